"""The entries of `allowed_domains`, and the rule for the addresses behind them. Nothing here does I/O."""

import re
from collections.abc import Collection
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple, Self

Address = IPv4Address | IPv6Address

HTTPS_PORT = 443
_ENTRY = re.compile(r"(?:\[(?P<v6>[^]%]+)]|(?P<host>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]{0,62}\.){0,30}[a-z][a-z0-9_-]{0,62}")
_NAT64, _GLOBAL_V6 = IPv6Network("64:ff9b::/96"), IPv6Network("2000::/3")
# Azure's host agent has a public address, and older Pythons take the other two ranges for public.
_SPECIAL = tuple(map(ip_network, ("168.63.129.16/32", "192.0.0.0/24", "2002::/16")))
# Metadata services with addresses in private ranges.
_METADATA = tuple(map(ip_address, ("fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254", "100.100.100.200")))


class Destination(NamedTuple):
    hosts: str | IPv4Network | IPv6Network
    """A name, `*.name` for all under it, `*` for all, or addresses."""
    port: int | None = None

    @classmethod
    def parse(cls, entry: str) -> Self:
        """Raises `ValueError`."""
        if (found := _ENTRY.fullmatch(entry.lower())) and 0 < int(found["port"] or HTTPS_PORT) < 1 << 16:
            host, port = found["v6"] or found["host"].removesuffix("."), int(found["port"]) if found["port"] else None
            with suppress(ValueError):
                return cls(ip_network(host), port)
            if host == "*" or _NAME.fullmatch(host.removeprefix("*.")):
                return cls(host, port)
        raise ValueError(
            f"{entry.rpartition('@')[2]!r} must look like example.com, *.example.com, 10.1.2.3, 10.1.0.0/16 or "
            "[fd00::1], in ASCII, with :port at its end if that is not 443, and with no scheme or path"
        )

    def admits(self, host: str, port: int, *, is_plain: bool = False) -> bool:
        """Whether a sandbox may ask for this host. Plain HTTP needs an entry that names its port."""
        # What follows a "%" is no part of an address, but a resolver would take the whole for a name.
        if "%" in host or port != (self.port if is_plain else self.port or HTTPS_PORT):
            return False
        if not isinstance(self.hosts, str):
            return (address := as_address(host)) is not None and address in self.hosts
        if not _NAME.fullmatch(host):
            return self.hosts == "*" and as_address(host) is not None
        return host.endswith(self.hosts[1:]) if self.hosts.startswith("*") else host == self.hosts


def as_address(host: str) -> Address | None:
    """An IPv4 address that is written as IPv6 is given as what it reaches."""
    try:
        address = ip_address(host.partition("%")[0])
    except ValueError:
        return None
    if isinstance(address, IPv4Address):
        return address
    return IPv4Address(address.packed[-4:]) if address.ipv4_mapped or address in _NAT64 else address


def may_dial(
    host: str, address: Address, port: int, allowed: Collection[Destination], own: Collection[Address | None]
) -> bool:
    """Whether an admitted host may be reached at this address. `own` are the machine's addresses.

    Whoever controls a name can point it anywhere. So a private address must be listed itself or in a range, and one
    that leads to this machine or to a cloud's metadata must be listed itself.
    """
    listed = [entry.hosts for entry in allowed if (entry.port or HTTPS_PORT) == port]
    ranges = [hosts for hosts in listed if not isinstance(hosts, str) and address in hosts]
    if any(hosts.num_addresses == 1 for hosts in ranges):
        return True
    if address.is_loopback:
        return host == "localhost" and host in listed
    if address.is_link_local or address.is_unspecified or address.is_multicast or address in (*own, *_METADATA):
        return False
    if any(address in special for special in _SPECIAL):
        return False
    return bool(ranges) or (address.is_global and (address.version == 4 or address in _GLOBAL_V6))
