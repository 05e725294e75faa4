"""Takes the objects' state at a step's end, for the disk or for the launchers' memory."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from samestep.checkpoint.format.manifest import Part
from samestep.checkpoint.format.parts import SnapshotMemory
from samestep.checkpoint.memory.keeper import Snapshot
from samestep.checkpoint.state.assembly import assemble
from samestep.checkpoint.state.contents import Contents, Contribution
from samestep.checkpoint.store.joint import jointly
from samestep.runtime.run import Context


def capture(
    context: Context,
    contents: Contents,
    call: str,
    doing: str,
    instead: Mapping[str, Any],
    take: Callable[[Contribution, dict[str, Tensor]], object],
) -> None:
    """Hand this process's share and tensors to `take`, and refuse what any process has noted by then."""
    group, states = context.group, {}

    def collect() -> dict[str, Any]:
        states.update(contents.states(instead))
        digests = contents.ranks.digest(states)
        return {} if group.rank else digests

    def hand_over() -> None:
        take(*contents.capture(states, contents.ranks.patches(states, of_main)))

    of_main = jointly(group, call, doing, collect)[0]
    jointly(group, call, doing, hand_over)
    context.promise.settle()


class Snapshots:
    """For a `Keeper`."""

    def __init__(self, context: Context, contents: Contents) -> None:
        self._context, self._contents, self._memory = context, contents, SnapshotMemory(context.device)

    def take(self, step: int, instead: Mapping[str, Any], trend: dict[str, Any]) -> Snapshot:
        """A joint call."""
        taken = []

        def copy(contribution: Contribution, tensors: dict[str, Tensor]) -> None:
            taken.append(
                Snapshot(self._memory.snapshot(tensors), (contribution, list(tensors), trend), manifest)
            )

        def manifest(facts: list[Any], parts: list[Part]) -> bytes:
            contributions, names, trends = zip(*facts, strict=True)
            for part, tensors in zip(parts, names, strict=True):
                part["tensors"] = tensors
            return assemble(step, contributions, parts, self._contents.environment, trends[0], {}).to_bytes()

        doing = f"Keeping step {step} in memory failed"
        capture(self._context, self._contents, f"keep step {step}", doing, instead, copy)
        return taken[0]
