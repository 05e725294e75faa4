"""Habits from a plain PyTorch loop that would go wrong in a loop over `step.micro_batches`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

_LOOP = "Write `for micro_batch in step.micro_batches(batch): step.backward(loss)`, and then `step.update()`."
NO_LOSS_FN = f"This Step has no loss_fn, so it cannot be called. Pass one, or write your own loop. {_LOOP}"
SECOND_BACKWARD = (
    "step.backward was called twice for one micro-batch. Add the losses, and pass their sum in one call."
)
OUTSIDE_THE_LOOP = f"step.backward was called outside a loop over step.micro_batches. {_LOOP}"
NO_STEP = f"step.update() has no step to end. {_LOOP}"
NO_UPDATE = (
    "The last loop over step.micro_batches never reached step.update(), so that batch was not trained on. "
    "Call step.update() once after each such loop."
)
LEFT_EARLY = (
    "step.update() was called before the loop over step.micro_batches had run to its end, so the batch was "
    "not trained on. Call it after the loop, and do not leave the loop with break."
)
_STRAY = (
    "A backward other than step.backward reached the model, and its gradient would lack the micro-batch's "
    "weight and the loss scale. Write step.backward(loss) for loss.backward(), with all terms in one loss."
)
_NO_GRADIENT = (
    "Parameters hold no gradient here: step.backward sums gradients elsewhere, and step.update() applies "
    "them. Pass Step(clip_norm=...) to clip, read the result's grad_norm, and do not call optimizer.step()."
)


def with_gradients(trained: Mapping[Tensor, str]) -> list[str]:
    """Zeros are what `zero_grad(set_to_none=False)` leaves."""
    return [
        name for parameter, name in trained.items() if parameter.grad is not None and parameter.grad.any()
    ]


def refuse_stray_gradients(trained: Mapping[Tensor, str]) -> None:
    if with_gradients(trained):
        raise RuntimeError(_STRAY)


class _NoGradient(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("zero_", "_foreach_zero_"):
            return None
        if name not in ("__get__", "__set__", "detach_", "requires_grad_"):
            raise RuntimeError(_NO_GRADIENT)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


@contextmanager
def guarding_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Between the loop and the update, where `clip_grad_norm_` would find nothing and say nothing."""
    with ExitStack() as undo:
        for parameter in parameters:
            zero = torch.zeros((), dtype=parameter.dtype, device=parameter.device)  # Plain, even for a shard.
            parameter.grad = zero.expand(parameter.shape).as_subclass(_NoGradient)
            undo.callback(setattr, parameter, "grad", None)
            undo.enter_context(parameter.register_hook(_refuse))
        yield


def _refuse(_: Tensor) -> None:
    raise RuntimeError(_STRAY)
