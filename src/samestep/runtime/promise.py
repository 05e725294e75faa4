"""Tells users what breaks the promise: once for each cause, and as an error under `init(strict=True)`."""

import warnings

from samestep.runtime.group import Group
from samestep.text import printable_lines


class PromiseWarning(UserWarning):
    """Something in the script makes the run differ from a plain loop's, or follow the processes or a resume.

    The message names the cause and the way out. Under `init(strict=True)`, every process raises it.
    """


class Promise:
    """A `cause` is any text that tells one cause from another. It is not shown."""

    def __init__(self, group: Group | None, *, strict: bool) -> None:
        """A `Loader` that runs without `init` has no group."""
        self._group, self._strict = group, strict
        self._told: set[str] = set()
        self._noted: dict[str, str] = {}
        self._alerts_seen = 0

    def breach(self, cause: str, message: str) -> None:
        """For what every process finds at the same point. Rank 0 speaks for all."""
        self._tell({cause: message}, speaks=self._group is None or self._group.rank == 0)

    def note(self, cause: str, message: str) -> None:
        """For what only some processes may find. It is told at the next `settle` or `flush`."""
        if cause not in self._told and cause not in self._noted:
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
        everyone = group.gather("checking the promise", own)
        self._tell(
            {cause: text for noted in everyone for cause, text in noted.items()}, speaks=not group.rank
        )

    def flush(self) -> None:
        """Tell this process's notes without the others, where no joint call may follow."""
        own, self._noted = self._noted, {}
        self._tell(own, speaks=True)

    def _tell(self, messages: dict[str, str], *, speaks: bool) -> None:
        if self._strict and messages:
            raise PromiseWarning("\n".join(map(printable_lines, messages.values())))
        for cause, message in messages.items():
            if cause not in self._told:
                self._told.add(cause)
                if speaks:
                    warnings.warn(printable_lines(message), PromiseWarning, stacklevel=4)
