"""Chooses the modules to gather one at a time, and the parameters that FSDP2 cannot shard."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from samestep.arguments import suggest

Kinds = type[nn.Module] | str | Iterable[type[nn.Module] | str]


def choose_blocks(model: nn.Module, kinds: Kinds | None) -> dict[str, nn.Module]:
    """By name. None holds another, and none shares a parameter with the rest of the model."""
    if kinds is not None:
        listed = [kinds] if isinstance(kinds, type | str) else list(kinds)
        _check_kinds(model, listed)
        found = list(_outermost(model, lambda module: any(_is_a(module, kind) for kind in listed)))
    else:
        named = {
            name for module in model.modules() for name in getattr(module, "_no_split_modules", ()) or ()
        }
        found = list(_outermost(model, lambda module: type(module).__name__ in named))
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        if not found and lists:
            found = list(_members(max(lists, key=_size)))
    chosen = set(filter(_size, found))
    paths = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    calls = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return {
        name: block
        for name, block in model.named_modules()
        if block in chosen and not _shares_parameters(block, calls[block], paths)
    }


def left_whole(parameters: Iterable[Tensor]) -> set[Tensor]:
    """Of one unit. FSDP2 takes no scalar, and only one type among those that train."""
    parameters = list(parameters)
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.nbytes * parameter.requires_grad
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {p for p in parameters if not p.dim() or not p.numel() or (p.requires_grad and p.dtype != usual)}


def has_no_forward(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward


def _shares_parameters(block: nn.Module, times: int, paths: Counter[int]) -> bool:
    """Whether the model has a way to one of its parameters that does not lead through it."""
    inside = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
    return any(paths[parameter] != count * times for parameter, count in inside.items())


def _outermost(module: nn.Module, fits: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if fits(child) and not has_no_forward(child) else _outermost(child, fits)


def _members(container: nn.Module) -> Iterator[nn.Module]:
    """A list inside it stands for its own members if it cannot be called, or is most of the whole."""
    for child in container.children():
        is_trunk = isinstance(child, nn.Sequential) and 2 * _size(child) > _size(container)
        yield from _members(child) if has_no_forward(child) or is_trunk else [child]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_a(module: nn.Module, kind: type | str) -> bool:
    return type(module).__name__ == kind if isinstance(kind, str) else isinstance(module, kind)


def _check_kinds(model: nn.Module, kinds: list[type[nn.Module] | str]) -> None:
    for kind in kinds:
        if not isinstance(kind, type | str):
            raise TypeError(
                f"blocks takes module classes or their names, not a {type(kind).__name__}. Write "
                "shard(model, blocks=[Block])."
            )
        if not any(_is_a(module, kind) for module in model.modules()):
            name = kind if isinstance(kind, str) else kind.__name__
            present = {type(module).__name__ for module in model.modules()}
            raise ValueError(
                f"blocks names {name}, and the model has no such module. {suggest(name, present)}"
            )
