"""Automatic optimization. `training_step` runs on each micro-batch, and Lightning gets the step's loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep.frameworks.gather import detached
from samestep.frameworks.sums import Sums, accumulate, holding_all, take_gradients
from samestep.lightning.library import part as module_of
from samestep.lightning.library import reads, scripts_hooks
from samestep.lightning.tallies import Tallies, Tally, whole
from samestep.lightning.training_data import StepData
from samestep.loading.batch import MicroBatch
from samestep.runtime.run import Context
from samestep.step.losses.loss import Loss
from samestep.step.step import run_passes

_Refusal = module_of("utilities.exceptions").MisconfigurationException
_ZEROING = ("on_before_zero_grad", "optimizer_zero_grad")


class Automatic:
    """Building it is a joint call.

    Attributes:
        passes: Its Step runs the module.
        summing: Its Step has the gradients.
    """

    def __init__(self, context: Context, trainer: Any, tallies: Tallies) -> None:
        self._context, self._trainer, self._tallies = context, trainer, tallies
        model = holding_all([trainer.lightning_module], trainer.optimizers)
        self.passes = self.summing = Sums(context, model, getattr(trainer.precision_plugin, "scaler", None))

    def training_step(self, data: StepData, arguments: Sequence[Any]) -> dict[str, Any] | None:
        trainer, sums, own = self._trainer, self.passes, list[Tally]()
        sums.follow(trainer.optimizers)
        if self._is_about_to_zero():
            take_gradients(sums.parameters)  # Or they would lie beside the new ones.
        with sums.hiding_gradients(), self._tallies.collecting():
            body = partial(self._pass, data, arguments, own.append)
            run_passes(sums.step, data.share.batch, body, asides=[self._tallies.set_aside])
            result = sums.step.update()
        outputs = shared_outputs(trainer, self._tallies, own)
        if not result.count:
            return None
        dtype = torch.promote_types(torch.float32, trainer.lightning_module.dtype)
        loss = torch.tensor(result.loss, dtype=dtype, device=self._context.device, requires_grad=True)
        gradients = sums.take(result, 1.0)
        # Lightning scales the loss and calls backward, and this is where that leads.
        loss.register_hook(partial(self._deliver, gradients))
        return {**outputs, "loss": loss}

    def _pass(
        self,
        data: StepData,
        arguments: Sequence[Any],
        keep: Callable[[Tally], None],
        part: MicroBatch,
        counts: bool,
    ) -> None:
        trainer = self._trainer
        with self._tallies.taking(part.number, data.samples(part)) as tally:
            micro_batch = data.micro_batch(part)
            with trainer.precision_plugin.train_step_context():
                output = trainer.lightning_module.training_step(micro_batch, *arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not (isinstance(loss, Tensor) or output is None):
            raise _Refusal(
                "In automatic optimization, training_step must return a loss, a dict with one under 'loss', "
                "or None."
            )
        if isinstance(output, Mapping):
            tally.output = detached({name: value for name, value in output.items() if name != "loss"})
        if counts:
            keep(tally)
        if loss is None:
            self.passes.step.backward(Loss(0, 0))
        else:
            wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
            self.passes.step.backward(Loss(wide * tally.samples, tally.samples))

    def _is_about_to_zero(self) -> bool:
        trainer = self._trainer
        hooks = (hook for name in _ZEROING for hook in scripts_hooks(trainer, name))
        return not (trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches or any(hooks))

    def _deliver(self, gradients: dict[Tensor, Tensor], weight: Tensor) -> None:
        if (factor := float(weight)) != 1 and gradients:
            torch._foreach_mul_(list(gradients.values()), factor)
        accumulate(gradients, self._trainer.optimizers)
        gradients.clear()


def shared_outputs(trainer: Any, tallies: Tallies, own: list[Tally]) -> dict[str, Any]:
    """Add the passes' tallies, and join what they returned. A joint call.

    Numbers become the batch's mean. Rows are joined too, unless a hook would match them with its micro-batch.
    """
    first = dict(own[0].output or {}) if own else {}
    joins_rows = reads(trainer, "on_train_batch_end", "outputs") and not reads(
        trainer, "on_train_batch_end", "batch"
    )
    for tally in own:
        tally.output = {
            name: value for name, value in (tally.output or {}).items() if joins_rows or _is_number(value)
        }
    everyone = tallies.share("training_step", own)
    tallies.add(everyone)
    for name in dict.fromkeys(name for tally in everyone for name in tally.output):
        values, sizes = zip(*((t.output[name], t.samples) for t in everyone if name in t.output), strict=True)
        first[name] = _joined(values, sizes)
    return first


def _joined(values: Sequence[Any], sizes: Sequence[int]) -> Any:
    like = values[0]
    if _is_number(like):
        return (
            like.new_tensor(whole(values, sizes))
            if isinstance(like, Tensor) and len(values) > 1
            else whole(values, sizes)
        )
    if isinstance(like, Tensor) and like.dim() and len({value.shape[1:] for value in values}) == 1:
        return torch.cat(list(values))
    return [item for value in values for item in value] if isinstance(like, list) else like


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.dim() and value.is_floating_point()
    return isinstance(value, float)
