"""The only way out of a sandbox."""

from turnpike_functions.hosts.proxy.proxy import Proxy

__all__ = ["Proxy"]
