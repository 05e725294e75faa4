"""Validation, test and predict. Every process goes through every batch, as one process alone would.

The work is shared all the same: each process runs one of the next few batches, and all then take up the
results one by one. Where a step leaves other traces than its tallies, every process runs every batch.
"""

from collections.abc import Iterator
from typing import Any

from samestep.diagnose.checks.undo import snapshot_of
from samestep.frameworks.data import EvaluationBatch, evaluation_batches
from samestep.frameworks.gather import detached
from samestep.lightning.library import part, reads, scripts_hooks
from samestep.lightning.stand_in import LoaderStandIn
from samestep.lightning.tallies import Tallies, Tally, samples_in
from samestep.nested import map_leaves
from samestep.runtime.objects.walk import reachable
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context
from samestep.step.meet.ranks import Ranks

_has_argument = part("utilities.signature_utils").is_param_in_hook_signature
_NAMES = {"validate": "validation", "sanity_check": "validation", "test": "test", "predict": "predict"}


class EvaluationLoader(LoaderStandIn):
    """It yields stubs, unless a hook comes first."""

    def __init__(self, loader: Any, trainer: Any, seed: int) -> None:
        super().__init__(loader)
        self._trainer, self._seed = trainer, seed
        self._gives_data = any(scripts_hooks(trainer, "on_before_batch_transfer"))
        self._is_stream = not hasattr(self.source.batch_sampler, "__len__")

    def __len__(self) -> int:
        return self.source.count()

    def for_the_loop(self) -> Iterator[Any]:
        self._read: dict[int, EvaluationBatch] = {}
        self._reading: Iterator[EvaluationBatch] = self._batches(slice(None))
        self._stride, self._next, number = 1, 0, 0
        while self.batch(number, 1) if self._is_stream or self._gives_data else number < len(self):
            self._read.pop(number - 2, None)  # Lightning reads one ahead.
            yield self._read[number].data if self._gives_data else Stub(self, number)
            number += 1

    def batch(self, number: int, stride: int) -> EvaluationBatch | None:
        """The next call is likely to be for the batch that comes `stride` later."""
        if (
            not self._is_stream
            and number not in self._read
            and (number, stride) != (self._next, self._stride)
        ):
            self._reading = self._batches(slice(number, None, stride))
            self._stride, self._next = stride, number
        while self._next <= number and (batch := next(self._reading, None)) is not None:
            self._read[batch.number], self._next = batch, batch.number + self._stride
        return self._read.get(number)

    def _batches(self, own: slice) -> Iterator[EvaluationBatch]:
        return evaluation_batches(self.source, self._seed, own, self._trainer.current_epoch)


class Stub:
    """Stands for a batch that this process may never need."""

    def __init__(self, loader: EvaluationLoader, number: int) -> None:
        self.loader, self.number = loader, number


class Evaluation:
    """One run of Lightning's loop."""

    def __init__(self, context: Context, trainer: Any, seed: int) -> None:
        self._context, self._trainer, self._module = context, trainer, trainer.lightning_module
        self._streams, name = Streams(seed, context.device), _NAMES[trainer.state.stage.value]
        self._tallies, self._ranks = Tallies(context, self._module, f"{name}_step"), Ranks(context)
        self._step = getattr(self._module, f"{name}_step")
        self._precision = getattr(
            trainer.precision_plugin, f"{name.replace('validation', 'val')}_step_context"
        )
        self._sends_batch = reads(trainer, f"on_{name}_batch_end", "batch")
        self._sends_output = name == "predict" or reads(trainer, f"on_{name}_batch_end", "outputs")
        is_watched = next(scripts_hooks(trainer, f"on_{name}_batch_start"), None) is not None
        self._is_shared = context.group.size > 1 and not is_watched
        self._counts: dict[int, int] = {}
        # By loader and batch.
        self._ahead: dict[tuple[int, int], Tally] = {}
        self._tried: set[int] = set()
        self._known: int | None = None
        self._ranks.find(reachable({"model": self._module}), trains=False)

    def batch_to_device(self, batch: Any, loader: int) -> Any:
        """Returns what the hooks see."""
        number = self._counts[loader] = self._counts.get(loader, -1) + 1
        self._place, self._known = (loader, number), None
        self._context.group.activity.advances += 1
        if isinstance(batch, Stub) and self._is_shared and self._place not in self._ahead:
            self._run_ahead(batch.loader, loader, number)
        if (tally := self._ahead.get(self._place)) is not None:
            return tally.output[1]
        data = map_leaves(batch, self._resolve, lambda leaf: isinstance(leaf, Stub))
        return self._transferred(data, loader, number)

    def step(self, *arguments: Any) -> Any:
        if (tally := self._ahead.pop(self._place, None)) is None:
            tally = self._run(arguments, *self._place, self._known)
        self._tallies.add([tally])
        return tally.output[0]

    def _resolve(self, stub: Stub) -> Any:
        batch = stub.loader.batch(stub.number, 1)
        assert batch is not None
        self._known = batch.samples if stub.loader.source.has_samples else None
        return self._trainer.precision_plugin.convert_input(batch.data)

    def _run_ahead(self, stand_in: EvaluationLoader, loader: int, first: int) -> None:
        """A joint call."""
        group, own = self._context.group, []
        number = first + group.rank
        batch = stand_in.batch(number, group.size) if number < self._limits()[loader] else None
        roots = {"model": self._module}  # After a loader's first round, only its own attributes are watched.
        before = snapshot_of(roots if loader in self._tried else reachable(roots))
        if batch is not None:
            data = self._transferred(self._trainer.precision_plugin.convert_input(batch.data), loader, number)
            known = batch.samples if stand_in.source.has_samples else None
            own.append(tally := self._run(self._arguments(data, loader, number), loader, number, known))
            tally.output = (
                detached(tally.output[0]) if self._sends_output else None,
                data if self._sends_batch else None,
            )
        self._tried.add(loader)
        metrics = {id(vars(metric)) for metric in self._tallies.metrics.values()}
        if any(change.place[0] not in metrics for change in before.changes()):
            own = [Tally(number, 0, reads_earlier=True)]
        everyone = self._tallies.share("evaluating", own)
        if any(tally.reads_earlier for tally in everyone):
            before.restore()
            self._is_shared = False
        else:
            self._ahead = {(loader, tally.number): tally for tally in everyone}

    def _limits(self) -> list[float]:
        trainer = self._trainer
        if trainer.sanity_checking:
            return list(trainer.num_sanity_val_batches)
        names = {"validate": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}
        return list(getattr(trainer, names[trainer.state.stage.value]))

    def _arguments(self, data: Any, loader: int, number: int) -> list[Any]:
        """As Lightning would pass them."""
        takes_number = _has_argument(self._step, "batch_idx", min_args=2)
        return [data, *[number] * takes_number, *[loader] * (len(self._limits()) > 1)]

    def _transferred(self, data: Any, loader: int, number: int) -> Any:
        with self._streams:
            self._streams.key("evaluation transfer", loader, number)
            return self._module._apply_batch_transfer_handler(data, self._context.device, loader)

    def _run(self, arguments: Any, loader: int, number: int, known: int | None) -> Tally:
        samples = samples_in(arguments[0], known)
        with self._tallies.collecting(), self._tallies.taking(number, samples) as tally, self._streams:
            self._streams.key("evaluate", loader, number)
            with self._ranks.alone(), self._precision():
                tally.output = self._step(*arguments), None
        return tally
