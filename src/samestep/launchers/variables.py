"""Reads environment variables, and names the one that is wrong."""

import re
from collections.abc import Mapping
from dataclasses import replace

from samestep.launchers.placement import LaunchError, Placement, job_ports

MAX_PROCESSES = 2**20


class Variables:
    """A variable that is blank counts as unset."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env

    def __contains__(self, name: str) -> bool:
        return bool(self.get(name))

    def get(self, name: str) -> str:
        return str(self._env.get(name, "")).strip()

    def first(self, *names: str) -> str:
        """The first of these names that is set."""
        for name in names:
            if name in self:
                return name
        raise LaunchError(
            f"{' or '.join(names)} is not set. Start the script with its launcher, set the variable, or "
            "choose the launcher with init(launcher=...): 'none' runs one process."
        )

    def text(self, name: str) -> str:
        return self.get(self.first(name))

    def number(self, *synonyms: str, low: int = 0, high: int = MAX_PROCESSES) -> int:
        name = self.first(*synonyms)
        value = to_number(self.get(name), name, low, high)
        for other in synonyms:
            if other in self and to_number(self.get(other), other, low, high) != value:
                raise LaunchError(
                    f"{name}={value} contradicts {other}={self.get(other)}. Unset the stale one."
                )
        return value

    def place(
        self, ranks: tuple[str, ...], sizes: tuple[str, ...], within: int = MAX_PROCESSES
    ) -> tuple[int, int]:
        """A rank, and the size that it must lie below."""
        rank, size = self.number(*ranks), self.number(*sizes, low=1)
        if rank >= size:
            raise LaunchError(
                f"{self.first(*ranks)}={rank} contradicts {self.first(*sizes)}={size}: ranks count from 0 "
                "and stay below the size."
            )
        if size > within:
            raise LaunchError(f"{self.first(*sizes)}={size} contradicts the job's size of {within}.")
        return rank, size

    def port(self, name: str) -> int:
        return self.number(name, low=1, high=65535)

    def with_rendezvous(
        self, placement: Placement, address: str | None, address_from: str, job: str | None
    ) -> Placement:
        """For launchers that name no port. The user's MASTER_ADDR and MASTER_PORT come first."""
        if "MASTER_ADDR" in self:
            address, address_from = self.get("MASTER_ADDR"), "MASTER_ADDR"
        placement = replace(placement, master_addr=address, addr_from=address_from)
        if "MASTER_PORT" in self:
            return replace(placement, master_port=self.port("MASTER_PORT"))
        return replace(placement, master_port=job_ports(job)[0], job=job) if job else placement


def to_number(value: object, name: str, low: int = 0, high: int = MAX_PROCESSES) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,18}", text) or not low <= int(text) <= high:
        raise LaunchError(f"{name} must be a whole number from {low} to {high}, not {text[:40]!r}.")
    return int(text)
