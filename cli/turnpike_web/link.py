"""Apart from the page's other modules, so that `turnpike dev` can print the link without loading them."""

from urllib.parse import urlencode


def link(host: str, port: int, token: str) -> str:
    """The address that signs a browser in."""
    host = "127.0.0.1" if host in ("*", "0.0.0.0", "::") else host
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/?{urlencode({'token': token})}"
