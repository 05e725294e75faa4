"""Finds this host's place on the network, and starts its agent."""

import logging
import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

from samestep.launch.agent import Agent
from samestep.launch.board import board_at, host_and_port, own_board
from samestep.launch.pings import answer_pings
from samestep.launch.planning import Rules
from samestep.launch.records import Host
from samestep.launchers.placement import LOOPBACK, LaunchError
from samestep.order.seeds import fingerprint
from samestep.runtime.join import network


def launch(
    command: Sequence[str],
    processes: int,
    rules: Rules,
    endpoint: str | None,
    run_id: str | None,
    address: str | None,
) -> int:
    """Run a script, given with its arguments. Returns the exit status."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):  # Each has a level of its own.
            logging.getLogger(name).setLevel(logging.CRITICAL)
    run_id, own = run_id or secrets.token_hex(16), _own_address(endpoint, address)
    # For a script that makes its own process group too.
    os.environ.update(network.choose_interfaces(own, is_given=address is not None))
    name, unique = os.environ.get("SAMESTEP_HOST") or socket.gethostname(), secrets.token_hex(8)
    try:
        port = answer_pings(own, unique) if rules.has_hosts else 0
    except OSError as error:
        raise LaunchError(f"--local-addr must be an address of this host, not {own}: {error}.") from None
    script = fingerprint(Path(command[0]).read_bytes(), *map(os.fsencode, command)) if rules.has_hosts else ""
    host = Host(unique, name, own, port, processes, script)
    board = own_board() if endpoint is None else board_at(endpoint, run_id)
    return Agent(command, board, host, rules, run_id).serve()


def _own_address(endpoint: str | None, given: str | None) -> str:
    """Where the other hosts reach this one."""
    try:
        if given is not None or endpoint is None:
            return network.resolved(given or LOOPBACK)
    except OSError as error:
        raise LaunchError(f"--local-addr {given} leads to no address: {error}.") from None
    server = host_and_port(endpoint)
    if server is not None and network.is_loopback(server[0]):
        return LOOPBACK
    return network.outside_address(server and server[0])
