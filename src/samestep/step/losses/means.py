"""Reads off a loss's graph what it is a mean over, such as the labels that are not ignored.

Nodes show what they saved as `_saved_*`, which PyTorch's notes on autograd describe. Their names are
PyTorch's own, so `check_node_names` fails loudly if those change.
"""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from samestep.step.losses.loss import Scalar

_MEAN, _SUM = 1, 2
_DEEPEST, _LONGEST_CHAIN = 500, 8
_PASSED_THROUGH = frozenset({"Add", "Sub", "Rsub", "Neg", "ToCopy", "View", "Clone", "Alias", "NanToNum"})
_OF_ONE_NUMBER = frozenset(
    {"Exp", "Log", "Log1P", "Sqrt", "Pow", "Mul", "Div", "Abs", "Clamp", "Maximum", "Minimum", "Tanh", "Relu"}
)
_ELEMENT_LOSSES = frozenset(
    {"MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
)
_ELEMENTWISE = frozenset({"Add", "Sub", "Rsub", "Mul", "Div"})
_BY_NAME = frozenset(
    {
        "AccumulateGrad",
        "Dot",
        "Index",
        "MaskedSelect",
        "Mean",
        "Nansum",
        "NllLoss",
        "NllLoss2D",
        "Stack",
        "Sum",
        "Where",
    }
)
# These take indices or sizes, which the graph does not show.
_TAKE_DATA = (
    "Embedding",
    "Index",
    "Gather",
    "Scatter",
    "Take",
    "Masked",
    "Where",
    "Nll",
    "Ctc",
    "Expand",
    "Repeat",
)


class Mean(NamedTuple):
    """One of the terms that a loss adds up."""

    count: Scalar  # type: ignore[assignment]
    factor: Scalar = 1.0
    # The count is a Python number, and so may be a constant that counts nothing.
    is_number: bool = False


class Means(NamedTuple):
    counted: list[Mean]
    # Other terms depend on the data too. They are taken for means over the samples.
    has_others: bool


class _Summand(NamedTuple):
    kind: Literal["mean", "sum", "zero", "other"]
    mean: Mean = Mean(1.0)
    node: Any = None


_OTHER = _Summand("other")


def means_in(loss: Tensor, samples: int) -> Means | None:
    """None if no term is a mean over a count of its own."""
    node: Any = loss.grad_fn
    if type(node).__name__ == "NllLossBackward0" and node._saved_reduction == _MEAN:  # The usual loss.
        return Means([Mean(_number(node._saved_total_weight))], False)
    terms = _terms(node, samples, 0, divided=False)
    counted = [term.mean for term in terms if term.kind == "mean"]
    return Means(counted, any(term.kind in ("sum", "other") for term in terms)) if counted else None


@cache
def check_node_names() -> None:
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
        logits = torch.zeros(2, device="cpu", requires_grad=True).expand(3, 2)
        labels = torch.tensor([0, 1, -100], device="cpu")
        loss = functional.cross_entropy(logits, labels) + logits[labels > 0].mean() + logits.exp().sum() / 5
    known = {name.partition("Backward")[0] for name in dir(torch._C._functions)}
    is_known = known >= _PASSED_THROUGH | _OF_ONE_NUMBER | _ELEMENT_LOSSES | _BY_NAME
    is_known &= all(any(name.startswith(start) for name in known) for start in _TAKE_DATA)
    if not is_known or means_in(loss, 3) != Means([Mean(2), Mean(1), Mean(5, is_number=True)], False):
        raise RuntimeError(f"samestep cannot read the losses of PyTorch {torch.__version__}. Upgrade it.")


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _terms(node: Any, samples: int, depth: int, *, divided: bool) -> list[_Summand]:
    """Of a node whose value is one number. Penalties on weights are left out: any mean of them is right."""
    terms: list[_Summand] = []
    pending = [node]
    while pending:
        name = _name(node := pending.pop())
        if name in _PASSED_THROUGH or (name == "Where" and len(_inputs(node)) == 1):
            pending += reversed(_inputs(node))
        elif name in ("NllLoss", "NllLoss2D") and node._saved_reduction == _MEAN:
            terms.append(_Summand("mean", Mean(_number(node._saved_total_weight))))
        elif name == "AccumulateGrad":
            continue
        elif depth < _DEEPEST and node is not None:
            terms += _reduced(node, name, samples, depth + 1, divided=divided)
        else:
            terms.append(_OTHER)
    return terms


def _reduced(node: Any, name: str, samples: int, depth: int, *, divided: bool) -> list[_Summand]:
    inputs = _inputs(node)
    if name == "Mul" and len(inputs) == 1:
        factor = _number(node._saved_self if node.next_functions[0][0] is None else node._saved_other)
        return [_times(term, factor, divided) for term in _terms(inputs[0], samples, depth, divided=divided)]
    if name == "Div" and len(inputs) == 1 and node.next_functions[0][0] is not None:
        terms = _terms(inputs[0], samples, depth, divided=True)
        if terms == [_OTHER] and _name(inputs[0]) == "Mean" and not _is_python_number(node._saved_other):
            return [_Summand("mean", Mean(samples * _size(node._saved_other)))]  # Over the mean of a mask.
        return _over(terms, node._saved_other, samples)
    if name in ("Mul", "Div") and len(inputs) == 2:  # A weight that is learnt is one for the whole batch.
        for data, weights in [inputs] if name == "Div" else [inputs, inputs[::-1]]:
            if _is_of_weights(weights):
                return _terms(data, samples, depth, divided=divided)
    if name in ("Sum", "Mean"):
        sizes = tuple(node._saved_self_sym_sizes)
        if not sizes:
            return _terms(inputs[0], samples, depth, divided=divided)
        if len(sizes) == 1 and _name(inputs[0]) == "Stack":
            terms = [t for each in _inputs(inputs[0]) for t in _terms(each, samples, depth, divided=divided)]
            return _over(terms, sizes[0], samples) if name == "Mean" else terms
    if not divided and _is_of_weights(node):
        return []
    if name in _OF_ONE_NUMBER:
        below = (term for each in inputs for term in _terms(each, samples, depth, divided=False))
        return [*(term for term in below if term.kind == "mean"), _OTHER]
    reduction = node._saved_reduction if name in _ELEMENT_LOSSES or name.startswith("NllLoss") else None
    if name in ("Sum", "Nansum", "Dot") or reduction == _SUM:
        return [_Summand("sum", node=node)]
    if (name == "Mean" or reduction == _MEAN) and (count := _selected(node)) is not None:
        return [_Summand("mean", Mean(count))]
    return [_OTHER]


def _times(term: _Summand, factor: Scalar, divided: bool) -> _Summand:
    if not isinstance(factor, Tensor) and not factor and not (divided and term.kind == "sum"):
        return _Summand("zero")
    if term.kind != "mean":
        return term
    if divided and factor == term.mean.count:
        return _Summand("sum")
    return term._replace(mean=term.mean._replace(factor=term.mean.factor * factor))


def _over(terms: list[_Summand], saved: Any, samples: int) -> list[_Summand]:
    is_number, divisor = _is_python_number(saved), _size(saved)
    if terms and all(term.kind == "sum" for term in terms):
        if all(term.node is not None and _is_of_weights(term.node) for term in terms):
            return []
        may_be_clamped = isinstance(divisor, Tensor) or (divisor == 1 and not (is_number and samples == 1))
        if may_be_clamped and len(terms) == 1:
            divisor = divisor * ((divisor != 1) | _adds_anything(terms[0].node))
        return [_Summand("mean", Mean(divisor, is_number=is_number))]
    if is_number and divisor == samples and terms and len(terms) % samples == 0:
        return [_OTHER]  # Each sample has terms of its own.
    if len(terms) == 1 and terms[0].mean.is_number:
        return [_Summand("mean", Mean(terms[0].mean.count * divisor, terms[0].mean.factor, is_number))]
    return [
        _times(term, 1 / divisor if isinstance(divisor, Tensor) or divisor else 0.0, False) for term in terms
    ]


def _adds_anything(node: Any) -> Any:
    """False for a sum over an empty mask, whose count is often clamped to 1."""
    name = _name(node)
    if name.startswith("NllLoss") and _is_at_hand(node, "total_weight"):
        return _number(node._saved_total_weight) > 0
    if name != "Sum":
        return True
    if 0 in node._saved_self_sym_sizes:
        return False
    product = _inputs(node)[0]
    if type(product).__name__ != "MulBackward0" or len(_inputs(product)) != 1:
        return True
    side = "self" if product.next_functions[0][0] is None else "other"
    return (
        not _is_at_hand(product, side)
        or _number(torch.as_tensor(getattr(product, f"_saved_{side}")).any()) > 0
    )


def _selected(node: Any) -> int | None:
    """How many rows a mean is over, if a mask chose them."""
    mean = node
    for _ in range(_LONGEST_CHAIN):
        if len(inputs := _inputs(node)) != 1:
            return None
        name = _name(node := inputs[0])
        if name == "Index":
            mask, *others = node._saved_indices
            if others or mask is None or mask.dtype != torch.bool:
                return None
        elif name != "MaskedSelect":
            continue
        count: int = node._input_metadata[0].shape[0]  # Summing the mask would wait for the device.
        sizes = mean._saved_self_sym_sizes if _name(mean) == "Mean" else mean._saved_self.shape
        return count if tuple(sizes[:1]) == (count,) else None
    return None


def _is_of_weights(node: Any) -> bool:
    """Whether only parameters go into it, and constants in their shape, such as an anchor."""
    pending = [(node, 0)]
    while pending:
        node, depth = pending.pop()
        if (name := _name(node)) == "AccumulateGrad":
            continue
        inputs = [(child, place) for child, place in node.next_functions if child is not None]
        if depth > _LONGEST_CHAIN or name.startswith(_TAKE_DATA) or isinstance(node, BackwardCFunction):
            return False
        if len(inputs) < len(node.next_functions):
            if name not in _ELEMENTWISE and name not in _ELEMENT_LOSSES:
                return False
            shape = node._saved_self.shape if name in _ELEMENT_LOSSES else node._input_metadata[0].shape
            if any(list(child._input_metadata[place].shape) != list(shape) for child, place in inputs):
                return False
        pending += [(child, depth + (name != "Add")) for child, _ in inputs]
    return True


def _is_at_hand(node: Any, name: str) -> bool:
    """False inside an activation checkpoint, where looking would run the user's code again."""
    return getattr(node, f"_raw_saved_{name}").unpack_hook is None


def _is_python_number(saved: Any) -> bool:
    """Autograd wraps one in a tensor, which still yields to any other in type promotion."""
    if not isinstance(saved, Tensor):
        return True
    narrow = torch.float16 if saved.is_floating_point() else torch.int8
    probe = torch.empty((), dtype=narrow, device="cpu")
    return saved.dtype != narrow and torch.result_type(saved, probe) == narrow


def _size(saved: Any) -> Scalar:
    return number.abs() if isinstance(number := _number(saved), Tensor) else abs(number)


def _number(saved: Any) -> Scalar:
    """One on a device stays there, so that nothing waits for it."""
    if isinstance(saved, Tensor) and not saved.is_cpu:
        return saved.detach().reshape(()).to(torch.float32 if saved.is_mps else torch.float64)
    return float((saved.item() if isinstance(saved, Tensor) else saved).real)
