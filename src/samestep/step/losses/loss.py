"""What `loss_fn` and an evaluation function return, and how their values add up."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

Scalar = Tensor | float


class Loss(NamedTuple):
    """A sum and the number of things summed, such as tokens. The mean is taken over the whole batch.

    Example:
        `Loss(F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum())`
    """

    total: Scalar
    count: Scalar  # type: ignore[assignment]


class Roots(NamedTuple):
    """Starts a backward pass. The resulting gradients are multiplied by `multiplier`, if any.

    If `counts()` is false they are dropped, since a mean of nothing makes them NaN. It waits for the device's
    forward pass, so ask once backward has given the device more to do.
    """

    values: list[Tensor]
    gradients: list[Tensor]
    multiplier: Scalar | None = None
    counts: Callable[[], bool] | None = None

    def backward(self) -> None:
        if len(self.values) == 1:
            self.values[0].backward(self.gradients[0])
        else:
            torch.autograd.backward(self.values, self.gradients)


class Term(NamedTuple):
    """One micro-batch's part in a mean: `value` is its own mean, or else its total."""

    value: Any
    count: Any
    is_mean: bool


def read_term(name: str, value: object, samples: int) -> Term:
    if not isinstance(value, Loss):
        return Term(_scalar(name, value), samples, True)
    return Term(
        _scalar(f"The total of {name}", value.total), _scalar(f"The count of {name}", value.count), False
    )


def read_metrics(metrics: object, samples: int) -> dict[str, Term]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Metrics must be a dict of means or Loss values, not {type(metrics).__name__}.")
    return {
        name: detached(read_term(f"the metric {name!r}", value, samples)) for name, value in metrics.items()
    }


def split_output(output: Any) -> tuple[Any, Mapping[str, Any]]:
    """`loss_fn` returns a loss, alone or with metrics."""
    if type(output) is tuple and len(output) == 2 and isinstance(output[1], Mapping):
        return output
    return output, {}


def read_output(output: object, samples: int) -> tuple[Term, dict[str, Term]]:
    """The loss, with its graph, and the metrics that `loss_fn` returned."""
    output, given = split_output(output)
    metrics = read_metrics(given, samples) if given else {}
    loss = read_term("the loss", output, samples)
    if not (isinstance(loss.value, Tensor) and loss.value.requires_grad) and not counts_nothing(loss):
        raise ValueError(
            "The loss has no graph, so nothing would train. Give the tensor itself, with no "
            ".item(), .detach() or no_grad, and check that some parameter it uses has requires_grad=True."
        )
    return loss, metrics


def counts_nothing(term: Term) -> bool:
    """Waits for the device, if the count is there."""
    return not term.count


def read_later(count: Tensor) -> Callable[[], bool]:
    """Whether a count on the device is not 0. Asking waits for what is queued now, and for nothing later."""
    if count.device.type not in ("cuda", "xpu"):
        return cache(count.__bool__)
    copy = count.detach().to("cpu", non_blocking=True)
    copied = torch.accelerator.current_stream().record_event()

    @cache
    def counts() -> bool:
        copied.synchronize()
        return bool(copy)

    return counts


def as_numbers(values: Sequence[Scalar]) -> list[float]:
    """As Python numbers, for one wait on the device."""
    numbers: list[Any] = []
    remote: dict[int, Tensor] = {}
    for value in values:
        if not isinstance(value, Tensor):
            numbers.append(value)
        elif value.is_cpu:
            numbers.append(value.item())
        else:
            remote[len(numbers)] = value.detach().to(torch.float32 if value.is_mps else torch.float64)
            numbers.append(None)
    if remote:
        for place, number in zip(remote, torch.stack(list(remote.values())).tolist(), strict=True):
            numbers[place] = number
    return numbers


def to_host(terms: Mapping[str, Term]) -> dict[str, Term]:
    numbers = iter(as_numbers([part for term in terms.values() for part in term[:2]]))
    return {name: Term(next(numbers), next(numbers), term.is_mean) for name, term in terms.items()}


def mean(terms: Collection[tuple[Any, ...]]) -> float:
    """NaN if nothing was counted. Exact sums, so the terms' order does not matter."""
    counted = math.fsum([term[1] for term in terms])
    totals = [value * count if is_mean else value for value, count, is_mean in terms if count]
    return exact_sum(totals) / counted if counted else math.nan


def means(metrics: Iterable[Mapping[str, tuple[Any, ...]]]) -> dict[str, float]:
    by_name: dict[str, list[tuple[Any, ...]]] = {}
    for terms in metrics:
        for name, term in terms.items():
            by_name.setdefault(name, []).append(term)
    return {name: mean(terms) for name, terms in by_name.items()}


def mean_factor(losses: Collection[Term], counted: float, samples: int) -> float:
    """What turns the summed gradient into the mean's. Means were weighted by their share of `samples`."""
    kinds = {is_mean for _, count, is_mean in losses if count}
    if len(kinds) > 1:
        raise TypeError("loss_fn returned a mean for some micro-batches and a Loss for others. Keep to one.")
    counts = [loss[1] for loss in losses]
    if not math.isfinite(counted) or min(counts, default=0) < 0:
        raise ValueError(f"A Loss's count must be finite and not negative: {counts}.")
    return (samples if True in kinds else 1) / counted if counted else 0.0


def exact_sum(values: Iterable[float]) -> float:
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):  # Beyond a double, or inf - inf.
        return math.nan


def _scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(()) if value.dim() else value
    if isinstance(value, Real):
        return float(value)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise (ValueError if isinstance(value, Tensor) else TypeError)(
        f"{name[0].upper()}{name[1:]} must be a scalar, not {found}. Return the mean over the micro-batch's "
        "samples, or Loss(total, count). For a Hugging Face output whose .loss is a mean over n tokens, that "
        "is Loss(output.loss * n, n)."
    )


def detached(term: Term) -> Term:
    return Term(term.value.detach(), term.count, term.is_mean) if isinstance(term.value, Tensor) else term
