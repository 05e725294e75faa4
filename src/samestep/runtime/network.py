"""This host's addresses, as the job's other hosts see them."""

import ipaddress
import os
import socket

import psutil

from samestep.launchers.placement import LOOPBACK

_INTERNET = (socket.AF_INET, socket.AF_INET6)


def is_loopback(host: str) -> bool:
    """By its spelling alone: a host's own name may mean loopback to it, and not to the others."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address_towards(host: str) -> str:
    """The address that this host's packets to `host` come from. None is sent."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
        except OSError:
            continue
    raise OSError(f"there is no route to {host}")


def own_name_address() -> str:
    """What gloo offers to the other processes, unless it is given an interface."""
    try:
        return address_towards(socket.gethostname())
    except OSError:
        return LOOPBACK


def interfaces() -> dict[str, str]:
    """The interface of each of this host's addresses."""
    found = psutil.net_if_addrs().items()
    return {entry.address: name for name, entries in found for entry in entries if entry.family in _INTERNET}


def choose_gloo_interface(address: str) -> str | None:
    """The interface that gloo must be given, where its own choice is one that no other host can reach."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or is_loopback(address) or not is_loopback(own_name_address()):
        return None
    return interfaces().get(address)


def listen(host: str | None, port: int = 0) -> socket.socket:
    """A listening socket on one address, or with None on all."""
    if host is None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=both)
    return socket.create_server((host, port), family=_INTERNET[":" in host], backlog=4096)
