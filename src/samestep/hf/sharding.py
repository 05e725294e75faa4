"""`fsdp=`, which turns `samestep.shard` on, and the files of a model that is sharded."""

from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from transformers.utils import SAFE_WEIGHTS_NAME

from samestep.step.dtensors import whole
from samestep.step.shard import shard
from samestep.step.sharding.model import sharded_of
from samestep.step.sharding.weights import save_sharded_weights


def shard_if_asked(model: Any, args: Any) -> None:
    if args.fsdp and sharded_of(model) is None:
        shard(model, args.fsdp_config.get("transformer_layer_cls_to_wrap") or None)


def save_sharded(trainer: Any, output_dir: str) -> None:
    """A joint call, in which no process holds all the weights."""
    model, is_main = trainer.model, trainer.args.should_save
    if is_peft_model(model):
        tensors = model.state_dict(keep_vars=True).items()
        state = {name: whole(t, "save_model()", to=0) if t.requires_grad else t for name, t in tensors}
        if is_main:
            model.save_pretrained(output_dir, state_dict=state, save_embedding_layers=False)
    else:
        save_sharded_weights(model.state_dict(), Path(output_dir, SAFE_WEIGHTS_NAME))
        if is_main and hasattr(model, "save_pretrained"):
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(output_dir)
            if model.can_generate():
                model.generation_config.save_pretrained(output_dir)
    if is_main and trainer.processing_class is not None:
        trainer.processing_class.save_pretrained(output_dir)
