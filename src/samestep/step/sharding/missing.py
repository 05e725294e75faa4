"""Tells a parameter that pretrained files have lost from a new one, such as a head's or an adapter's."""

import re
from collections.abc import Container, Mapping

from torch import Tensor, nn


def new_parameters(model: nn.Module, loaded: Container[Tensor]) -> dict[Tensor, str]:
    """LoRA's are new by nature, and left out."""
    return {p: name for name, p in model.named_parameters() if p not in loaded and "lora_" not in name}


def lost_from(
    model: nn.Module, lacking: Mapping[Tensor, str], loaded: Container[Tensor], in_blocks: Container[Tensor]
) -> list[str]:
    """Those that the pretrained model cannot have done without."""
    named = dict(model.named_parameters())
    in_other_blocks = {(_role(name), p.shape) for name, p in named.items() if p in loaded and p in in_blocks}
    first = next(iter(named.values()), None)
    # transformers' own word for the body. Its pooler serves only some heads.
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    body = getattr(inner, "base_model", inner)
    in_body = set(body.parameters()) if isinstance(body, nn.Module) and body is not inner else set()

    def is_lost(parameter: Tensor, name: str) -> bool:
        layer = model.get_submodule(name.rpartition(".")[0])
        is_plain = next(layer.children(), None) is None and not isinstance(layer, nn.ParameterDict)
        if is_plain and any(sibling in loaded for sibling in layer.parameters()):
            return True
        if parameter in in_blocks:
            return (_role(name), parameter.shape) in in_other_blocks
        is_input = parameter is first and isinstance(layer, nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        return is_input or (is_plain and parameter in in_body and "pooler" not in name)

    return [name for parameter, name in lacking.items() if is_lost(parameter, name)]


def _role(name: str) -> str:
    """Without the block's number."""
    return re.sub(r"(?<![^.])\d+\.", "", name, count=1)
