"""A sharded model as steps and evaluations see it.

FSDP2 gathers and frees the weights. It leaves the gradients on the gathered parameters, for a step to take
block by block.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samestep.nested import tensors_in
from samestep.step.dtensors import divided_like, is_sharded
from samestep.step.sharding.block_checks import BlockWatch
from samestep.step.sharding.lockstep import Lockstep, Unit
from samestep.step.sharding.parts import PartCalls
from samestep.step.sharding.progress import forget_progress

T = TypeVar("T")

_ATTRIBUTE = "_samestep_sharded"
_OWN_BACKWARD = (
    "A sharded model's gradients are summed only by samestep.Step, so this backward would train nothing. "
    "Write step.backward(loss) in a loop over step.micro_batches(batch), or give Step a loss_fn."
)
_OF_A_PASS = ("_first", "_last", "_previous", "_recording", "_on_complete", "_waiting")


class Sharded:
    """
    Attributes:
        root: Has the parameters outside the blocks. They stay gathered while a step or an evaluation runs.
        classes: Each module's own.
        added: The names of the attributes that sharding has given each module.
    """

    def __init__(
        self,
        lockstep: Lockstep,
        root: Unit,
        blocks: list[Unit],
        watch: BlockWatch,
        declare_root: Callable[[], None],
        as_built: Mapping[nn.Module, tuple[type, set[str]]],
    ) -> None:
        """`as_built` has each module's class and the names of its attributes, from before FSDP2."""
        self.lockstep, self.root, self.blocks, self.watch = lockstep, root, blocks, watch
        self._declare_root = cache(declare_root)
        # Where each block was first and last called in the pass under way.
        self._first: dict[Unit, int] = {}
        self._last: dict[Unit, int] = {}
        self._calls, self._previous = 0, root
        self._recording, self._active = True, False
        self._on_complete: Callable[[Unit], None] | None = None
        self._waiting: dict[Unit, None] = {}
        vars(root.module)[_ATTRIBUTE] = self
        for unit in (root, *blocks):
            unit.module.register_forward_pre_hook(torch.compiler.disable(partial(self._before, unit)))
            unit.module.register_forward_hook(torch.compiler.disable(partial(self._after, unit)))
        root.module.register_load_state_dict_pre_hook(_divide_loaded)
        self.classes = {module: kind for module, (kind, _) in as_built.items()}
        self.added = {module: vars(module).keys() - names for module, (_, names) in as_built.items()}
        self._shards = {name: p for name, p in root.module.named_parameters() if is_sharded(p)}
        for parameter in self._shards.values():
            lockstep.enrol_parameter(parameter)
        self.wholes = lockstep.wholes
        self._part_calls = PartCalls(root, blocks, self._declare_root, self._show_writes)

    @contextmanager
    def running(self, call: str) -> Iterator[None]:
        """A block for passes, which every process enters. Each pass ends with `end_pass`."""
        model, outer = self.root.module, self.lockstep.call
        self.lockstep.call, self._active = call, True
        try:
            self._keep_root(True)
            self._declare_root()
            model.unshard()
            self.root.note_gathered()
            self._forget_pass()
            with self._part_calls.not_needed():
                yield
        except BaseException:
            forget_progress(self.lockstep.units.values())
            raise
        finally:
            self.lockstep.call, self._active, self._recording = outer, False, True
            self._keep_root(False)
            for unit in (self.root, *self.blocks):
                unit.module.reshard()
                unit.drop_gradients()

    def in_turns(self, call: str, inputs: Sequence[T]) -> Generator[T, None, None]:
        """For passes without gradients, of which some processes may have more than others."""
        with self.running(call):
            for turn in range(max(self.lockstep.group.gather(call, len(inputs)))):
                yield from inputs[turn : turn + 1]
                self.end_pass()

    def end_pass(self) -> None:
        self.lockstep.serve()
        self._forget_pass()

    def backward(self, start: Callable[[], None], on_complete: Callable[[Unit], None]) -> None:
        """Run `start`, and pass on each unit once, as soon as its gradients are complete."""
        self._waiting, self._on_complete = dict.fromkeys([*self.blocks[::-1], self.root]), on_complete
        try:
            start()
        finally:
            self._on_complete = None
        for unit in self._waiting:
            on_complete(unit)
        if late := next((unit for unit in self.blocks if unit.has_gradients()), None):
            raise RuntimeError(
                f"{late.name} got a gradient after backward had left it, as when a loss holds a gradient "
                "made with create_graph=True. Leave that module out of shard(blocks=...)."
            )

    def set_aside(self) -> Callable[[], None]:
        """Lets another pass run. Returns what lets this one go on."""
        own = {name: vars(self)[name] for name in _OF_A_PASS}
        self._first, self._last, self._previous = {}, {}, self.root
        self._recording, self._on_complete = True, None
        return partial(vars(self).update, own)

    def refuse_stray_gradients(self) -> None:
        if any(unit.has_gradients() for unit in (self.root, *self.blocks)):
            raise RuntimeError(_OWN_BACKWARD)

    def _show_writes(self, unit: Unit) -> None:
        unit.note_gathered()
        for name, gathered in unit.gathered.items() if self.wholes.is_open else ():
            self.wholes.show(self._shards[name], gathered)

    def _keep_root(self, keep: bool) -> None:
        self.root.module.set_reshard_after_forward(not keep, recurse=False)
        self.root.module.set_reshard_after_backward(not keep, recurse=False)

    def _forget_pass(self) -> None:
        self._first, self._last, self._previous = {}, {}, self.root
        for unit in self.lockstep.units.values():  # Such as a discriminator's, in its generator's step.
            unit.drop_gradients()

    def _before(self, unit: Unit, *_: object) -> None:
        self._show_writes(unit)
        if self._on_complete is not None:
            return  # A checkpoint recomputes it.
        if unit is self.root:
            self._recording = torch.is_grad_enabled()
            self._previous = self._previous if self._active else unit
        elif self._recording:
            self._calls += 1
            self._first.setdefault(unit, self._calls)
            self._last[unit] = self._calls
            # FSDP2's own choice looks back into earlier passes, of which processes have run unequal numbers.
            before = unit if self._previous is self.root else self._previous
            unit.module.set_modules_to_backward_prefetch([before.module])
            self.root.module.set_modules_to_backward_prefetch([unit.module])
            self._previous = unit

    def _after(self, unit: Unit, module: nn.Module, inputs: object, output: object) -> None:
        if unit is self.root:
            self._recording = True
        else:
            torch.clear_autocast_cache()  # It would keep a half-precision copy of every block.
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._on_reach, unit))

    def _on_reach(self, unit: Unit, _: Tensor) -> None:
        """Autograd runs later nodes first, so it is done with every block that began after this one."""
        if self.lockstep.call is None and any(p.requires_grad for p in unit.gathered.values()):
            raise RuntimeError(_OWN_BACKWARD)
        if self._on_complete is not None and unit in self._last:
            for later in [each for each in self._waiting if self._first.get(each, 0) > self._last[unit]]:
                del self._waiting[later]
                self._on_complete(later)


def sharded_of(model: nn.Module) -> Sharded | None:
    return vars(model).get(_ATTRIBUTE)


def _divide_loaded(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """So that `load_state_dict` takes whole tensors too."""
    if vars(model)[_ATTRIBUTE].wholes.is_open:
        return
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(value := state.get(name), Tensor) and value.shape == parameter.shape:
            state[name] = divided_like(parameter, value)
