"""`fsdp=`, which turns `samestep.shard` on, and the code that runs around a model that is sharded."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from transformers.utils import SAFE_WEIGHTS_NAME

from samestep.step.gathered import gathered
from samestep.step.shard import shard
from samestep.step.sharding.model import sharded_of
from samestep.weights.plain import save_weights

# Processes come to these unequally often.
_APART = ("on_substep_end", "on_prediction_step", "on_push_begin")


def shard_if_asked(model: Any, args: Any) -> None:
    if args.fsdp and sharded_of(model) is None:
        if any(config.peft_type == "ADALORA" for config in getattr(model, "peft_config", {}).values()):
            raise ValueError(
                "AdaLoRA reads its weights and gradients outside their layers. Drop fsdp, or use LoRA."
            )
        shard(model, args.fsdp_config.get("transformer_layer_cls_to_wrap") or None)


def show_callbacks_the_whole_model(handler: Any) -> None:
    stock = handler.call_event

    def call_event(event: str, *arguments: Any, **options: Any) -> Any:
        # A script may also log on one process alone.
        is_joint = "loss" in options["logs"] if event == "on_log" else event not in _APART
        sharded = sharded_of(handler.model)
        with gathered(handler.model) if is_joint and sharded and not sharded.lockstep.call else nullcontext():
            return stock(event, *arguments, **options)

    handler.call_event = call_event


def save_sharded(trainer: Any, output_dir: str) -> None:
    """A joint call, in which no process holds all the weights."""
    model = trainer.model
    with gathered(model):
        if not trainer.args.should_save:
            return
        state = model.state_dict(keep_vars=True)
        if is_peft_model(model):
            model.save_pretrained(output_dir, state_dict=_with_whole_adapters(model, state))
        else:
            save_weights(state, Path(output_dir, SAFE_WEIGHTS_NAME))
            if hasattr(model, "save_pretrained"):
                model.config.architectures = [type(model).__name__]
                model.config.save_pretrained(output_dir)
                if model.can_generate():
                    model.generation_config.save_pretrained(output_dir)
        if trainer.processing_class is not None:
            trainer.processing_class.save_pretrained(output_dir)


def _with_whole_adapters(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """peft also saves embeddings that were resized. The blocks' frozen weights are the base model's."""
    sharded = sharded_of(model)
    assert sharded is not None
    in_blocks = {name for block in sharded.blocks for name in block.places}
    return {
        name: tensor.detach()
        if name not in in_blocks
        or tensor.requires_grad
        or not model.peft_config.keys().isdisjoint(name.split("."))
        else tensor
        for name, tensor in state.items()
    }
