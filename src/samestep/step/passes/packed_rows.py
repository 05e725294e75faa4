"""Finds a transformers model that is given packed rows in a way that lets their documents see each other."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def takes_packed_rows(module: nn.Module) -> bool:
    """Whether it is the part of a transformers model that builds the attention mask."""
    is_model = "config" in vars(module) and hasattr(type(module), "base_model")
    return is_model and module.base_model is module and hasattr(module.config, "use_cache")


def attends_across(module: Any, arguments: Mapping[str, Any]) -> bool:
    """transformers reads the boundaries off `position_ids` only if it makes no cache."""
    positions, use_cache = arguments.get("position_ids"), arguments.get("use_cache")
    if (
        not isinstance(positions, Tensor)
        or positions.dim() != 2
        or arguments.get("attention_mask") is not None
    ):
        return False
    caches = module.config.use_cache if use_cache is None else use_cache
    if not caches or (module.training and getattr(module, "gradient_checkpointing", False)):
        return False
    return "flash" not in str(getattr(module.config, "_attn_implementation", "")) and bool(
        (positions[:, 1:] == 0).any()
    )
