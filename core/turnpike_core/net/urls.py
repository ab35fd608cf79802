"""Servers' addresses, which may hold credentials."""

from urllib.parse import SplitResult, urlsplit


def split_strictly(url: str) -> SplitResult:
    """Raises `ValueError` for a password with a bare `/`, `?` or `#`, part of which would be taken for the host."""
    parts = urlsplit(url)
    if url.count("@") != parts.netloc.count("@"):
        raise ValueError("the password is not percent-encoded")
    return parts


def without_credentials(url: str) -> str:
    scheme, separator, rest = url.partition("://")
    if not separator:
        return url.rpartition("@")[2]
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
