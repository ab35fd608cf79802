"""The only way out of a sandbox. `proxy.py` accepts connections, and gives each request to one of the routes."""

from turnpike_functions.hosts.proxy.proxy import Proxy

__all__ = ["Proxy"]
