"""Tells a parameter that pretrained files have lost from a new one, such as a head's or an adapter's."""

import re
from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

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
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    first = next(iter(named.values()), None)
    # transformers' own word for the body. Its pooler serves only some heads.
    inner: Any = getattr(model, "get_base_model", lambda: model)()
    body = getattr(inner, "base_model", inner)
    in_body = set(body.parameters()) if isinstance(body, nn.Module) and body is not inner else set()
    saved_as = getattr(getattr(inner, "config", None), "architectures", None) or ()
    is_as_saved = type(inner).__name__ in saved_as and hasattr(inner, "get_output_embeddings")
    saved_head = inner.get_output_embeddings() if is_as_saved else None

    def is_lost(parameter: Tensor, name: str) -> bool:
        layer = model.get_submodule(name.rpartition(".")[0])
        is_plain = next(layer.children(), None) is None and not isinstance(layer, nn.ParameterDict)
        # A tied weight may be there for the sake of another layer.
        if is_plain and any(each in loaded and uses[each] == 1 for each in layer.parameters()):
            return True
        if layer is saved_head:
            return True
        if parameter in in_blocks:
            return (_role(name), parameter.shape) in in_other_blocks
        is_input = parameter is first and isinstance(layer, nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        return is_input or (is_plain and parameter in in_body and "pooler" not in name)

    # transformers leaves out what it computes, such as sinusoidal positions.
    unsaved = getattr(inner, "_keys_to_ignore_on_save", None) or ()
    computed = {parameter for name, parameter in inner.named_parameters() if name in unsaved}
    return [
        name for parameter, name in lacking.items() if parameter not in computed and is_lost(parameter, name)
    ]


def _role(name: str) -> str:
    """Without the block's number."""
    return re.sub(r"(?<![^.])\d+\.", "", name, count=1)
