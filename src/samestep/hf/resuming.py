"""Goes on from a `checkpoint-N` folder: one of ours, or a stock Trainer's."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from samestep.checkpoint.format.manifest import read_manifest
from samestep.checkpoint.resume.resume import resume_newest
from samestep.checkpoint.state.contents import Contents
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.joint import jointly
from samestep.errors import CheckpointError
from samestep.runtime.promise import PromiseWarning
from samestep.runtime.run import Context, require_context
from samestep.step.sharding.weights import load_into
from samestep.step.step import Step
from samestep.text import printable

# What `ignore_data_skip` allows to change.
OF_THE_DATA = ("dataset", "dataset length", "batch_size", "batch_sampler", "micro_batches")


def is_ours(path: str) -> bool:
    return bool(Folder(path).slots())


def micro_batches_of(path: str | None) -> int | None:
    if path is None or not is_ours(path):
        return None
    folder = Folder(path)
    loader = read_manifest(folder, max(folder.slots())).objects.get("Loader", {})
    count: int | None = loader.get("identity", {}).get("micro_batches")
    return count


def resume(context: Context, path: str, contents: Contents, allowed: Collection[str]) -> None:
    folder = Folder(path)
    with _in_a_trainers_words():
        resume_newest(context.run, folder, list(folder.slots()), contents, allowed)


def load_weights(model: Any, path: str) -> bool:
    """As `from_pretrained` would, if the folder is one of its kind.

    The stock code passes over the tensors that `save_pretrained` has renamed or split, such as experts.
    """
    has_files = any(Path(path, name).is_file() for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    if not (has_files and isinstance(model, PreTrainedModel)):
        return False
    if lost := load_into(model, path, convert=True):
        require_context("Trainer").promise.refuse(
            "missing-weights",
            f"{printable(path)} lacks {len(lost)} parameters, such as {lost[0]}, which would keep the values "
            "that they have. Build the model as the run that wrote it did.",
        )
    return True


def adopt(context: Context, path: str, step: Step, scheduler: Any) -> None:
    """From a stock Trainer's files. It has loaded the weights already."""
    holders = {OPTIMIZER_NAME: step.optimizer, SCHEDULER_NAME: scheduler, SCALER_NAME: step.scaler}
    present = [name for name in holders if Path(path, name).is_file()]

    def load() -> None:
        for name in present:
            if (holder := holders[name]) is not None:
                state = torch.load(Path(path, name), "cpu", weights_only=True)
                holder.load_state_dict(state)

    jointly(context.group, "resume", f"Cannot resume from {printable(path)}", load)
    if missing := [name for name in (OPTIMIZER_NAME, SCHEDULER_NAME) if name not in present]:
        context.promise.refuse(
            "lost-state",
            f"{path} has no {' and no '.join(missing)}, so that state would start afresh. A run can go on "
            "only from a checkpoint that was saved without save_only_model, FSDP and DeepSpeed.",
        )


@contextmanager
def _in_a_trainers_words() -> Iterator[None]:
    def reworded(message: object) -> str:
        text = str(message).replace("Checkpoints(..., allow_changes", "Trainer(..., allow_changes")
        if any(f"'{name}'" in text or f'"{name}"' in text for name in OF_THE_DATA):
            text += (
                " For other data or another batch, set ignore_data_skip=True, which begins the epoch again."
            )
        return text

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    except (CheckpointError, PromiseWarning) as error:
        error.args = (reworded(error),)
        raise
    for warning in caught:
        warnings.warn(reworded(warning.message), warning.category, stacklevel=4)
