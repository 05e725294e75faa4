"""Keeps the documents of a packed row apart in a transformers model."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from samestep.step.passes.hooks import PassHooks


def keeping_documents_apart(modules: Iterable[nn.Module]) -> PassHooks:
    """transformers reads the boundaries off `position_ids` only if it makes no cache."""
    hooks = PassHooks()
    for module in filter(_builds_the_mask, modules):
        hooks.add(module.register_forward_pre_hook(_without_cache, with_kwargs=True))
    return hooks


def _builds_the_mask(module: Any) -> bool:
    is_model = "config" in vars(module) and hasattr(type(module), "base_model")
    return is_model and module.base_model is module and hasattr(module.config, "use_cache")


def _without_cache(module: Any, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    positions, use_cache = options.get("position_ids"), options.get("use_cache")
    if not (module.config.use_cache if use_cache is None else use_cache) or not isinstance(positions, Tensor):
        return None
    if options.get("attention_mask") is not None or options.get("past_key_values") is not None:
        return None
    is_packed = positions.dim() == 2 and (positions[:, 1:] == 0).any()
    return (inputs, options | {"use_cache": False}) if is_packed else None
