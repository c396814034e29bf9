"""These rules decide which addresses the job service may deliver to.

Clients choose the address, so it must be one that they could reach themselves, and not one on the
service's own machine or network.
"""

import asyncio
import re
import socket
from collections.abc import Collection, Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

_MAX_URL_LENGTH = 8192
_RESOLVE_S = 10
_PUBLIC_IPV6 = ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")  # Older Pythons treat this range as public.
_NAT64 = ip_network("64:ff9b::/96")

NOT_PUBLIC = "its host is not a public address; JOB_ALLOWED_HOSTS can allow it"


def read_url(text: str) -> URL:
    """Parse a URL, or raise ValueError. The path and query may be signed, so they stay as given."""
    advice = ValueError("expected an http or https URL, in ASCII and without spaces")
    if len(text) > _MAX_URL_LENGTH:
        raise ValueError(f"longer than {_MAX_URL_LENGTH} characters")
    try:
        url = URL(text, encoded=True)
        usable = url.scheme in ("http", "https") and url.raw_host and url.port
    except ValueError:
        raise advice from None
    if not usable or not re.fullmatch(r"[!-~]+", text):
        raise advice
    return url


def is_listed(url: URL, allowed_hosts: Collection[str]) -> bool:
    return (url.raw_host or "").lower().rstrip(".") in {host.rstrip(".") for host in allowed_hosts}


def are_public(addresses: Iterable[str]) -> bool:
    return all(_is_public(ip_address(address)) for address in addresses)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not (address.is_multicast or address in _PROTOCOL_ASSIGNMENTS)
    translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    if carried := address.ipv4_mapped or address.sixtofour or translated:
        return _is_public(carried)
    return address.is_global and address in _PUBLIC_IPV6


async def check_url(text: str, allowed_hosts: Collection[str]) -> None:
    """Raise ValueError unless the URL's host is allowed or resolves only to public addresses.

    A name may resolve differently later, so each connection is checked too.
    """
    url = read_url(text)
    if is_listed(url, allowed_hosts):
        return
    look_up = asyncio.get_running_loop().getaddrinfo
    try:
        found = await asyncio.wait_for(
            look_up(url.raw_host, url.port, type=socket.SOCK_STREAM), _RESOLVE_S
        )
    except (OSError, UnicodeError, asyncio.TimeoutError):
        raise ValueError("its host name cannot be resolved") from None
    if not are_public(str(info[4][0]) for info in found):
        raise ValueError(NOT_PUBLIC)
