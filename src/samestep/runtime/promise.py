"""Refuses what breaks the promise, by a named cause, unless the user has waived that cause."""

import warnings
from collections.abc import Collection, Iterable

from samestep.arguments import one_of
from samestep.runtime.comm.group import Group
from samestep.text import printable_lines

# Users' scripts hold these names, so none may change. docs/promise.md explains each.
CAUSES = (
    "alternating-updates",
    "buffer-writes",
    "changed-data",
    "changed-environment",
    "changed-model",
    "changed-schedule",
    "clipping",
    "collective",
    "compile",
    "data-state",
    "data-thread",
    "ddp-partial-batch",
    "different-data",
    "different-hardware",
    "different-weights",
    "epoch-loop",
    "kept-rank",
    "layerdrop",
    "lost-state",
    "micro-batches",
    "missing-weights",
    "mixed-means",
    "not-repeatable",
    "optimizer",
    "other-run",
    "outside-generation",
    "own-count",
    "parameter-writes",
    "pass-state",
    "rank-in-data",
    "sampler-state",
    "skipped-steps",
    "stray-backward",
    "unknown-launcher",
    "worker-info",
)


class PromiseWarning(UserWarning):
    """A `PromiseError` whose cause the script has waived, with `init(allow=...)` or `init(strict=False)`."""


class PromiseError(PromiseWarning):
    """The run would differ from a plain loop's, or follow the processes or a resume, so it stops.

    Every process raises it. The message names the cause and the way out.

    Attributes:
        causes: The names that `init(allow=...)` takes.
    """

    causes: tuple[str, ...] = ()


def allowed_causes(allow: str | Iterable[str], *, strict: bool) -> tuple[str, ...]:
    if not isinstance(allow, Iterable):
        raise TypeError(f"allow must be a list of causes, not {allow!r}. strict=False allows them all.")
    named = {one_of("cause", name, CAUSES) for name in ([allow] if isinstance(allow, str) else allow)}
    return tuple(sorted(named)) if strict else CAUSES


class Promise:
    """A waived cause is a warning, given once."""

    def __init__(self, group: Group | None, allowed: Collection[str] = ()) -> None:
        """A `Loader` that runs without `init` has no group."""
        self._group, self._allowed = group, allowed
        self._told: set[str] = set()
        self._noted: dict[str, str] = {}
        self._alerts_seen = 0

    def allows(self, cause: str) -> bool:
        return one_of("cause", cause, CAUSES) in self._allowed

    def refuse(self, cause: str, message: str, *, error: type[PromiseError] = PromiseError) -> None:
        """For what every process finds at the same point. If the cause is waived, rank 0 warns for all."""
        self._tell({cause: message}, speaks=self._group is None or self._group.rank == 0, error=error)

    def note(self, cause: str, message: str) -> None:
        """For what only some processes may find. It is told at the next `settle` or `flush`."""
        if one_of("cause", cause, CAUSES) not in self._told and cause not in self._noted:
            self._noted[cause] = message
            if self._group is not None:
                self._group.alert()

    def settle(self) -> None:
        """Tell what any process noted. All call it after the same joint call, which carried the alerts."""
        group = self._group
        if group is None or group.alerts == self._alerts_seen:
            return
        self._alerts_seen = group.alerts
        own, self._noted = self._noted, {}
        everyone = reversed(group.gather("checking the promise", own))
        self._tell(
            {cause: text for noted in everyone for cause, text in noted.items()}, speaks=not group.rank
        )

    def flush(self) -> None:
        """Tell this process's notes without the others, where no joint call may follow."""
        own, self._noted = self._noted, {}
        self._tell(own, speaks=True)

    def _tell(
        self, messages: dict[str, str], *, speaks: bool, error: type[PromiseError] = PromiseError
    ) -> None:
        texts = {cause: f"[{cause}] {printable_lines(message)}" for cause, message in messages.items()}
        if refused := [cause for cause in texts if not self.allows(cause)]:
            waiver = f"To go on regardless, pass samestep.init(allow={sorted({*self._allowed, *refused})})."
            refusal = error("\n".join([*(texts[cause] for cause in refused), waiver]))
            refusal.causes = tuple(refused)
            self._noted = {cause: text for cause, text in self._noted.items() if cause not in refused}
            raise refusal
        for cause, text in texts.items():
            if cause not in self._told:
                self._told.add(cause)
                if speaks:
                    warnings.warn(text, PromiseWarning, stacklevel=4)
