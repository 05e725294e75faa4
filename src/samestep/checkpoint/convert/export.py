"""From a checkpoint to files that need no samestep: weights, an optimizer's state, a peft adapter."""

import posixpath
from collections.abc import Callable
from datetime import datetime
from itertools import chain
from typing import Any

import fsspec
import torch

from samestep import migrations
from samestep.arguments import suggest
from samestep.checkpoint.convert.inspection import inspect_slots, locate
from samestep.checkpoint.convert.plain_optimizer import plain_state_dicts
from samestep.checkpoint.format.frozen import LEFT_OUT
from samestep.checkpoint.format.manifest import Manifest
from samestep.checkpoint.format.parts import Parts
from samestep.checkpoint.format.values import decode
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.errors import CheckpointError, Damaged
from samestep.storage import Storage, file_at
from samestep.urls import shown
from samestep.weights import adapters
from samestep.weights.plain import read_header, save_weights

_CPU = torch.device("cpu")


def export(
    location: str,
    output: str,
    step: int | None,
    name: str | None,
    warn: Callable[[str], None],
    what: str = "weights",
) -> Slot:
    """Write `what` of the object `name`, by default the first Step, and return where it came from."""
    exporter = _Exporter(location, step, name, warn)
    {"weights": exporter.weights, "optimizer": exporter.optimizer, "adapter": exporter.adapter}[what](output)
    return exporter.slot


class _Exporter:
    def __init__(
        self, location: str, step: int | None, name: str | None, warn: Callable[[str], None]
    ) -> None:
        found = locate(location)
        steps = sorted({slot.step for _, slots in found for slot, published in slots.items() if published})
        if step not in (None, *steps):
            raise CheckpointError(
                f"{shown(location)} has no checkpoint of step {step}. It has steps {steps}."
            )
        found = [
            (each, {s: whole for s, whole in slots.items() if step in (None, s.step)})
            for each, slots in found
        ]
        folder, self.slot, manifest = _newest_whole(location, found, warn)
        name = name or ("Step" if "Step" in manifest.objects else next(iter(manifest.objects)))
        if name not in manifest.objects:
            raise CheckpointError(f"The checkpoint has no object {name!r}. {suggest(name, manifest.objects)}")
        self._folder, self._manifest, self._warn = folder, manifest, warn
        self._name, self._saved = name, manifest.objects[name]
        self._was_chosen = (
            step is not None or Slot.parse(posixpath.basename(location.rstrip("/"))) is not None
        )
        self._is_newest = not any(whole and s > self.slot for _, slots in found for s, whole in slots.items())

    def weights(self, output: str) -> None:
        weights = self._encoded_weights()
        self._keep_newer(output)
        lack = None
        if "owned" in self._saved and (left_out := self._saved["state"].get(LEFT_OUT)):
            lack = f"The checkpoint leaves out {len(left_out)} frozen parameter(s). Load with strict=False."
        if adapters.is_adapted(weights):
            lack = (
                f"{lack or ''} This is a peft model, whose tensors from_pretrained would not find under "
                "these names. For that, export it with --adapter."
            ).lstrip()
        if lack:
            self._keep_whole_model(output, set(weights), lack)
            self._warn(lack)
        with Parts(self._folder, self.slot, self._manifest) as parts:

            def read(name: str) -> Any:
                return decode(weights[name], parts.read, _CPU)

            # Each is read twice, so that only one is ever held.
            forms = {name: _form(read(name)) for name in weights}
            save_weights(forms, output, read, step=str(self.slot.step))

    def optimizer(self, output: str) -> None:
        """A list of `state_dict`s, if the Step has several optimizers."""
        self._require_step("--optimizer")
        if not self._is_newest:  # Its format has no place for the step.
            self._keep_newer(output)
        with Parts(self._folder, self.slot, self._manifest) as parts:
            found = plain_state_dicts(self._saved, lambda value: decode(value, parts.read, _CPU))
        folder, name = file_at(output)
        with folder.publishing(name) as path:
            torch.save(found[0] if len(found) == 1 else found, path)

    def adapter(self, output: str) -> None:
        """As in peft, adapters other than "default" go to folders of their names."""
        self._require_step("--adapter")
        folder, weights = Storage(output), self._encoded_weights()
        configs = self._saved.get("adapters", {})
        if not configs and not adapters.is_adapted(weights):
            raise CheckpointError(f"The model of {self._name} is no PeftModel. Leave out --adapter.")
        trained = {key.partition("#")[0] for key in self._saved["owned"]}
        for name, config in (configs or migrations.adapter_configs(folder, adapters.CONFIG_FILE)).items():
            if "/" in name or "." in name:
                raise CheckpointError(f"The adapter's name {name!r} would not make a folder's name.")
            inside = "" if name == "default" else f"{name}/"
            own = adapters.adapter_weights(weights, trained, name, config)
            self._keep_newer(path := posixpath.join(output, inside + adapters.WEIGHTS_FILE))
            with Parts(self._folder, self.slot, self._manifest) as parts:
                save_weights(decode(own, parts.read, _CPU), path, step=str(self.slot.step))
            folder.publish(inside + adapters.CONFIG_FILE, config.encode())

    def _keep_newer(self, output: str) -> None:
        """Unless the user has named the step. A file that does not state its own is judged by its time."""
        for path in self._manifest.beside.get("files", {}):
            if Storage(output).key == Storage(posixpath.join(self._folder.location, path)).key:
                raise CheckpointError(
                    f"{shown(output)} has these weights already, and the checkpoint needs it as it is. "
                    "Use that file, or export to another."
                )
        if self._was_chosen or (there := read_header(output)) is None:
            return
        if (step := there.metadata.get("step", "")).isdecimal():
            is_newer, why = int(step) > self.slot.step, f"is of step {step}"
        else:
            files, path = fsspec.url_to_fs(output)
            saved_at = datetime.fromisoformat(self._manifest.saved_at)  # In whole seconds.
            is_newer, why = files.modified(path).timestamp() >= saved_at.timestamp(), "was written later"
        if is_newer:
            raise CheckpointError(
                f"The newest whole checkpoint is of step {self.slot.step}, and {shown(output)} {why}. Export "
                f"to another file, or replace it with --step {self.slot.step}."
            )

    def _keep_whole_model(self, output: str, names: set[str], lack: str) -> None:
        """For weights that do not make a model by themselves."""
        folder, name = file_at(output)
        if (there := read_header(output)) is not None and there.names - names:
            harm = f"{shown(output)} has {len(there.names - names)} tensor(s) that would be lost"
        elif name == "model.safetensors" and "config.json" in folder.names():
            harm = "Beside a config.json, from_pretrained would fill the model with random values"
        else:
            return
        raise CheckpointError(f"{lack} {harm}, so export to another file.")

    def _encoded_weights(self) -> dict[str, Any]:
        saved = self._saved
        state = saved["state"]["model"] if "owned" in saved else saved["state"]
        if not isinstance(state, dict) or state.get("$") not in (None, "dict", "OrderedDict", "defaultdict"):
            raise CheckpointError(
                f"The state of {self._name} is no dict of tensors. Choose another with --object."
            )
        # The wrappers of DDP and torch.compile are no part of the model that will load these.
        prefix = "module." if self._name.startswith("DistributedDataParallel") else ""
        items = state["items"] if "$" in state else state.items()
        return {str(key).removeprefix(prefix).replace("_orig_mod.", ""): value for key, value in items}

    def _require_step(self, option: str) -> None:
        if "owned" not in self._saved:
            raise CheckpointError(
                f"{option} needs a Step, and {self._name} is none. Choose one with --object."
            )


def _form(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if is_tensor else value


def _newest_whole(
    location: str, found: list[tuple[Folder, dict[Slot, bool]]], warn: Callable[[str], None]
) -> tuple[Folder, Slot, Manifest]:
    for inspection in chain.from_iterable(inspect_slots(*each) for each in reversed(found)):
        if isinstance(inspection.problem, Damaged):
            warn(f"Passing over {inspection.slot}: {inspection.problem}.")
        elif inspection.problem:
            raise inspection.problem
        elif inspection.manifest:
            return inspection.folder, inspection.slot, inspection.manifest
    raise CheckpointError(f"No checkpoint in {shown(location)} is whole.")
