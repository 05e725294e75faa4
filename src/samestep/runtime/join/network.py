"""This host's addresses, as the job's other hosts see them."""

import ipaddress
import os
import socket
from contextlib import suppress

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


def resolved(host: str) -> str:
    """Its IPv4 address, if it has one."""
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def outside_address(towards: str | None) -> str:
    """The likeliest at which other hosts reach this one, where its own name may mean loopback."""
    for host in filter(None, (towards, socket.gethostname())):
        with suppress(OSError):
            if not is_loopback(address := address_towards(host)):
                return address
    return next((each for each in interfaces() if "." in each and not is_loopback(each)), LOOPBACK)


def interfaces() -> dict[str, str]:
    """The interface of each of this host's addresses."""
    found = psutil.net_if_addrs().items()
    return {entry.address: name for name, entries in found for entry in entries if entry.family in _INTERNET}


def choose_interfaces(address: str, *, is_given: bool = False) -> dict[str, str]:
    """The variables that the backends need, unless they are set, if the others reach this host at `address`.

    A job on loopback must open no port to the network, and gloo may choose what no other host can reach.
    """
    if is_loopback(address):
        names, address = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], LOOPBACK
    else:
        names = ["GLOO_SOCKET_IFNAME"] if is_given or is_loopback(own_name_address()) else []
    interface = interfaces().get(address)
    return {name: interface for name in names if interface and not os.environ.get(name)}


def listen(host: str | None, port: int = 0) -> socket.socket:
    """A listening socket on one address, or with None on all."""
    if host is None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=both)
    return socket.create_server((host, port), family=_INTERNET[":" in host], backlog=4096)
