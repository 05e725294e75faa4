"""What launchers write on their board. A *round* is one start of the job's processes."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from samestep.text import printable


class Host(NamedTuple):
    # Of this run of its launcher.
    id: str
    name: str
    address: str
    # Where it answers pings.
    port: int
    processes: int
    # A fingerprint of its script and arguments.
    command: str = ""

    def __str__(self) -> str:
        return printable(f"host {self.name} ({self.address})")


class Failure(NamedTuple):
    rank: int
    # Negative for a signal.
    code: int
    step: int | None
    # The class and the traceback of what the script raised.
    error: str | None = None
    traceback: str | None = None


@dataclass
class Entry:
    """A host's word in a round, which it writes again and again.

    Attributes:
        is_ready: Its processes have ended, and the next can start.
        hub: The first of the hosts that it reaches. Hosts with the same one can train together.
        store: The port of a new store, for a round that it leads.
        outcome: How its processes ended by themselves: "finished", "stopped" or "failed".
        leaves_on: The signal that has told it to go.
        has_stepped: In this round, and `has_trained` in any.
        serves: The board ends with it.
        history: Its `Ledger`, if it has had a part in the job.
    """

    host: Host
    beat: int = 0
    is_ready: bool = False
    hub: str | None = None
    store: int = 0
    outcome: str | None = None
    failure: Failure | None = None
    was_paused: bool = False
    leaves_on: str | None = None
    has_memory: bool = False
    has_stepped: bool = False
    has_trained: bool = False
    serves: bool = False
    limit: int | None = None
    history: dict[str, Any] | None = None

    @classmethod
    def read(cls, value: dict[str, Any]) -> Self:
        failure = value["failure"] and Failure(*value["failure"])
        return replace(cls(**value), host=Host(*value["host"]), failure=failure)


class End(NamedTuple):
    """Why a round's processes are to be killed. The first host to know says it."""

    # "lost", "failed" or "limit".
    kind: str
    host: str
    words: str = ""


@dataclass
class Plan:
    """A round, or with a `status` the job's end.

    Attributes:
        command: Hosts that have it go on with the job when none of its own are left.
        hosts: In the order of their ranks, each with the processes that it starts.
        only_saves: They are too few to train, and write what their memory has to the disk.
        limit: The most processes that the script can use.
        failures: Those of the job so far.
        futile: Rounds in a row that have failed before any step, or at the step `failed_at`.
        expelled: A host that has failed as it joined.
        error: The step and the class of the last round's error.
        notes: Rank 0's, of all earlier rounds.
        events: What has led to it, in words.
    """

    job: str = ""
    hosts: list[Host] = field(default_factory=list)
    command: str | None = None
    store: int = 0
    only_saves: bool = False
    status: int | None = None
    limit: int | None = None
    failures: int = 0
    futile: int = 0
    failed_at: int | None = None
    expelled: str | None = None
    error: list[Any] | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    history: dict[str, Any] | None = None
    events: list[str] = field(default_factory=list)
    traceback: str | None = None

    @classmethod
    def read(cls, value: dict[str, Any]) -> Self:
        return replace(cls(**value), hosts=[Host(*host) for host in value["hosts"]])

    @property
    def processes(self) -> int:
        return sum(host.processes for host in self.hosts)

    def place_of(self, host: Host) -> int | None:
        return next((at for at, each in enumerate(self.hosts) if each.id == host.id), None)
