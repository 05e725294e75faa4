"""From a checkpoint to a file of weights."""

from collections.abc import Callable, Mapping

import torch

from samestep.arguments import suggest
from samestep.checkpoint.errors import CheckpointError, Damaged
from samestep.checkpoint.folder import Folder, Slot
from samestep.checkpoint.frozen import LEFT_OUT
from samestep.checkpoint.inspection import inspect_slots, locate
from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.parts import Parts
from samestep.checkpoint.values import decode
from samestep.checkpoint.weights import save_weights


def export(
    location: str, output: str, step: int | None, name: str | None, warn: Callable[[str], None]
) -> Slot:
    """Write the weights of the object `name`, by default the first Step, and return where they came from."""
    folder, slots = locate(location)
    if step is not None:
        if step not in (steps := sorted({slot.step for slot, published in slots.items() if published})):
            raise CheckpointError(f"{folder} has no checkpoint of step {step}. It has steps {steps}.")
        slots = {slot: published for slot, published in slots.items() if slot.step == step}
    slot, manifest = _newest_whole(folder, slots, warn)
    name = name or ("Step" if "Step" in manifest.objects else next(iter(manifest.objects)))
    if name not in manifest.objects:
        raise CheckpointError(f"The checkpoint has no object {name!r}. {suggest(name, manifest.objects)}")
    saved = manifest.objects[name]
    if "owned" in saved and (left_out := saved["state"].get(LEFT_OUT)):
        warn(
            f"The checkpoint leaves out {len(left_out)} frozen parameter(s). Load the file with strict=False."
        )
    with Parts(folder, slot, manifest) as parts:
        encoded = saved["state"]["model"] if "owned" in saved else saved["state"]
        state = decode(encoded, parts.read, torch.device("cpu"))
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The state of {name} is no dict of tensors. Choose another with --object.")
    # The wrappers of DDP and torch.compile are no part of the model that will load these.
    prefix = "module." if name.startswith("DistributedDataParallel") else ""
    weights = {str(key).removeprefix(prefix).replace("_orig_mod.", ""): value for key, value in state.items()}
    save_weights(weights, output)
    return slot


def _newest_whole(
    folder: Folder, slots: dict[Slot, bool], warn: Callable[[str], None]
) -> tuple[Slot, Manifest]:
    for inspection in inspect_slots(folder, slots):
        if isinstance(inspection.problem, Damaged):
            warn(f"Passing over {inspection.slot}: {inspection.problem}.")
        elif inspection.problem:
            raise inspection.problem
        elif inspection.manifest:
            return inspection.slot, inspection.manifest
    raise CheckpointError(f"No checkpoint in {folder} is whole.")
