"""Values for tensors on the meta device, made one module at a time by the model's own initialisers."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.order.seeds import derive_seed
from samestep.runtime.rng.streams import Streams

# In every byte. It makes each float a NaN.
_UNSET = 0xFF


def initial_values(model: nn.Module, wanted: Mapping[str, Tensor], seed: int) -> Iterator[tuple[str, Tensor]]:
    """Whole and on the CPU, by name. All else is on the meta device meanwhile, and so draws nothing."""
    by_module: dict[str, list[str]] = {}
    for name in wanted:
        by_module.setdefault(name.rpartition(".")[0], []).append(name)
    streams = Streams(seed)
    with _all_on_meta(model):
        for path, names in by_module.items():
            module = model.get_submodule(path)
            keys = {name: name.rpartition(".")[2] for name in names}
            blanks = {key: getattr(module, key) for key in keys.values()}
            for key, blank in blanks.items():
                _place(module, key, _unset_like(blank))
            with streams, torch.no_grad(), torch.device("cpu"):
                streams.key("initial weights", derive_seed(0, path))
                _initialise(model, path)
            for name, key in keys.items():
                value = getattr(module, key).detach()
                _check_set(name, module, value)
                _place(module, key, blanks[key])
                yield name, value


def _initialise(model: nn.Module, path: str) -> None:
    """In the order of a constructor: each module's own rule from the inside out, and then the model's."""
    steps = path.split(".") if path else []
    chain = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
    rules = [_method(module, "_init_weights") for module in chain]
    for module in chain:
        if reset := _method(module, "reset_parameters") or _method(module, "_reset_parameters"):
            reset()
    for at, module in enumerate(chain):
        if (rule := next(filter(None, rules[at:]), None)) is None:
            break
        if inspect.signature(rule).parameters:
            rule(module)
        elif rule is rules[at]:
            rule()
    for module in chain:
        if reset := _method(module, "reset_lora_parameters"):  # peft's, which starts each product at zero.
            for adapter in getattr(module, "r", ()):
                reset(adapter, True)


def _method(module: nn.Module, name: str) -> Any:
    """Not one that a wrapper's `__getattr__` would find in what it wraps."""
    return getattr(module, name) if hasattr(type(module), name) else None


def _unset_like(blank: Tensor) -> Tensor:
    raw = torch.full((blank.nbytes,), _UNSET, dtype=torch.uint8, device="cpu")
    return raw.view(blank.dtype).view(blank.shape)


def _check_set(name: str, module: nn.Module, value: Tensor) -> None:
    if value.is_meta:
        unset = True
    elif value.is_floating_point():
        unset = bool(value.isnan().any())
    else:
        unset = bool(value.numel() and (value.reshape(-1).view(torch.uint8) == _UNSET).all())
    if unset:
        raise ValueError(
            f"{name} is on the meta device, and nothing gives it values. Set it in a reset_parameters() "
            f"method of {type(module).__name__}, or pass shard(weights=...) a file that has it."
        )


def _place(module: nn.Module, key: str, value: Tensor) -> None:
    old = getattr(module, key)
    wrap = partial(nn.Parameter, requires_grad=old.requires_grad) if isinstance(old, nn.Parameter) else None
    setattr(module, key, wrap(value) if wrap else value)


@contextmanager
def _all_on_meta(model: nn.Module) -> Iterator[None]:
    held = [
        (module, key, tensor)
        for module in model.modules()
        for named in (module.named_parameters, module.named_buffers)
        for key, tensor in named(recurse=False, remove_duplicate=False)
    ]
    try:
        for module, key, tensor in held:
            _place(module, key, torch.empty_like(tensor, device="meta"))
        yield
    finally:
        for module, key, tensor in held:
            setattr(module, key, tensor)
