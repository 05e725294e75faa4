"""What passes can reach beside the model's tensors: other modules, such as a teacher, and generators."""

from types import FrameType
from typing import Any

from torch import nn

from samestep.runtime.devices.checksum import is_plain_tensor
from samestep.runtime.objects.members import variables_of_frame
from samestep.runtime.objects.walk import reachable
from samestep.runtime.rng.generators import OwnGenerators
from samestep.runtime.rng.streams import Streams
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.meet.ranks import Ranks
from samestep.step.passes.buffers import Buffers
from samestep.step.passes.graph import is_compiled

PREFIX = "outside "
# Of a Step, and after each load.
FIRST_STEPS = 4
# Finding out whether larger buffers change is not worth a copy of them. They may be quantized weights.
_LARGEST_COPIED_BYTES = 64 * 2**20


class OutsideModules:
    """A module's state is treated as the model's is, once a pass of the first steps has changed it.

    Attributes:
        is_first: The step under way is one of the first.
        is_compiled: Passes can reach code that torch.compile has taken.
    """

    def __init__(
        self, model: nn.Module, loss_fn: object, buffers: Buffers, streams: Streams, ranks: Ranks
    ) -> None:
        self._model, self._buffers, self._streams, self._ranks = model, buffers, streams, ranks
        self._functions = vars(loss_fn) if isinstance(loss_fn, BatchLoss) else {"loss_fn": loss_fn}
        self._steps = 0
        self.is_first = self.is_compiled = False

    def roots(self, frame: FrameType | None) -> dict[str, Any]:
        """`frame` runs the user's own loop."""
        roots = dict(self._functions) if frame is None else variables_of_frame(frame)
        return {"model": self._model, "the loop's model": roots.pop("model", None), **roots}

    def modules(self, objects: dict[str, Any]) -> dict[str, nn.Module]:
        own = set(map(id, self._buffers.own.values()))
        return {
            PREFIX + path: value
            for path, value in objects.items()
            if issubclass(type(value), nn.Module) and id(value) not in own
        }

    def start_again(self) -> None:
        self._steps = 0

    def begin(self, frame: FrameType | None) -> dict[str, nn.Module]:
        """Returns the modules outside the model, in the first steps."""
        self._steps += 1
        self.is_first = self._steps <= FIRST_STEPS
        if self._steps == FIRST_STEPS + 1:
            self._buffers.end_trial()
        # A loop may make a new generator for each step or epoch.
        has_drawn = self._streams.own is not None and self._streams.own.drawn
        if not (self.is_first or has_drawn):
            return {}
        objects = reachable(self.roots(frame), services=True)
        own = OwnGenerators(objects)
        self._streams.own, own.drawn = own if own.generators else None, has_drawn
        if not self.is_first:
            return {}
        self._ranks.find(objects)
        self._buffers.ignore(self._ranks.kept.keys())
        self.is_compiled |= any(map(is_compiled, objects.values()))
        modules, small, total = self.modules(objects), {}, 0
        for name, module in sorted(modules.items(), key=lambda entry: _buffer_bytes(entry[1])):
            if (total := total + _buffer_bytes(module)) <= _LARGEST_COPIED_BYTES:
                small[name] = module
        self._buffers.put_on_trial(small)
        return modules


def _buffer_bytes(module: nn.Module) -> int:
    buffers = module._buffers.values()
    return sum(
        b.nbytes if is_plain_tensor(b) else _LARGEST_COPIED_BYTES + 1 for b in buffers if b is not None
    )
