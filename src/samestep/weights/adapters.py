"""peft's adapters: their configs in a checkpoint, and their tensors as peft's own files name them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from samestep.errors import CheckpointError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# Their files hold the model's own tensors. Some others compute theirs, as P-tuning does.
_KINDS = ("LORA", "IA3", "PROMPT_TUNING")
# These hold whole modules by adapter. Elsewhere its name is a tensor's last part, or the one before.
_HOLDERS = ("modules_to_save", "prompt_encoder")
_RENAMED = {
    ".lora_magnitude_vector.weight": ".lora_magnitude_vector",
    "prompt_encoder.embedding.weight": "prompt_embeddings",
    ".modules_to_save.": ".",
}


def adapter_configs(model: nn.Module) -> dict[str, str]:
    """The text of each adapter's config file, if this is a PeftModel."""
    if not any(base.__name__ == "PeftModel" for base in type(model).__mro__):
        return {}
    configs: Any = model.peft_config
    return {
        name: json.dumps(config.to_dict() | {"inference_mode": True}, indent=2, default=_as_json)
        for name, config in configs.items()
    }


def is_adapted(weights: Collection[str]) -> bool:
    return any(name.startswith(("base_model.model.", "prompt_encoder.")) for name in weights)


def adapter_weights(
    weights: Mapping[str, Any], trained: Collection[str], adapter: str, config: str
) -> dict[str, Any]:
    """The adapter's own tensors, and those of the base model that have trained, such as biases."""
    if (kind := json.loads(config).get("peft_type")) not in _KINDS:
        raise CheckpointError(
            f"export writes adapters of the kinds {', '.join(_KINDS)}, and this one is {kind}. Resume the "
            "run and call model.save_pretrained."
        )
    found = {}
    for name, tensor in weights.items():
        parts = name.split(".")
        if adapter in parts[-2:] or any(f"{holder}.{adapter}." in name for holder in _HOLDERS):
            del parts[len(parts) - 1 - parts[::-1].index(adapter)]
            name = ".".join(parts)
            for old, new in _RENAMED.items():
                name = name.replace(old, new)
            found[name] = tensor
        elif name in trained and name.endswith(".bias"):
            found[name] = tensor
    if not found:
        raise CheckpointError(f"The model has no tensor of an adapter named {adapter!r}.")
    return found


def _as_json(value: object) -> object:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)
