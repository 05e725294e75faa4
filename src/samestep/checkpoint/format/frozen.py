"""`save_frozen=False`: parameters that have never trained are saved as digests, not as values."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from samestep.errors import CheckpointError
from samestep.runtime.devices.checksum import checksums, is_plain_tensor
from samestep.runtime.run import require_context
from samestep.step.digest import digest_tensors
from samestep.step.dtensors import is_sharded, local
from samestep.step.step import Step, parts_of

LEFT_OUT = "left_out"
# Frozen now, but the loop or a checkpoint changed them. By Step, since that outlives any one `Checkpoints`.
_changed: WeakKeyDictionary[Step, set[str]] = WeakKeyDictionary()


class Frozen:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._digests: dict[str, str] = {}
        # As the script has built them, which is how a resume will find them.
        self._checksums = _checksums(
            {n: p for n, p in step.model.named_parameters(remove_duplicate=False) if not p.requires_grad}
        )

    def leave_out(self, shared: dict[str, Any]) -> dict[str, Any]:
        """A Step's state without them. Each is hashed once, and one that the loop changes is saved."""
        step = self._step
        trained, changed = parts_of(step).optimizers.ever_trained(), _changed.setdefault(step, set())
        frozen = {
            name: parameter
            for name, parameter in step.model.named_parameters(remove_duplicate=False)
            if not (parameter.requires_grad or parameter in trained or name in changed)
            and name in shared["model"]
        }
        own = [
            name for name, now in _checksums(frozen).items() if self._checksums.setdefault(name, now) != now
        ]
        changed.update(*parts_of(step).context.group.gather("comparing frozen weights", own))
        left_out = {}
        for name, parameter in frozen.items():
            if name not in changed:
                del shared["model"][name]
                left_out[name] = self._digests[name] = self._digests.get(name) or _digest(parameter)
        return shared | {LEFT_OUT: left_out}


def fill_in(step: Step, shared: Mapping[str, Any]) -> None:
    """Complete a saved state from the model as the script built it, which must be as it was."""
    weights, built = shared["model"], dict(step.model.named_parameters(remove_duplicate=False))
    _changed.setdefault(step, set()).update(
        name
        for name, parameter in built.items()
        if name in weights and not parameter.requires_grad and not _is_same(weights[name], parameter)
    )
    for name, digest in shared.get(LEFT_OUT, {}).items():
        if name not in built:
            continue  # The model has changed, and that was allowed.
        if _digest(built[name]) != digest:
            raise CheckpointError(
                f"The frozen parameter {name} is not as it was, and save_frozen=False left it out of the "
                "checkpoint. Build the model from the same base weights, in the same dtype."
            )
        weights[name] = built[name].detach()


def _checksums(parameters: Mapping[str, Tensor]) -> dict[str, int]:
    """A quantized weight's bits cannot be read as they lie."""
    readable = {name: rows for name, p in parameters.items() if is_plain_tensor(rows := local(p))}
    return dict(zip(readable, checksums(readable.values()), strict=True))


def _is_same(saved: Tensor, parameter: Tensor) -> bool:
    if not is_sharded(saved):
        return not is_sharded(parameter) and torch.equal(saved, parameter.cpu())
    group = require_context("Checkpoints").group
    return all(group.gather("comparing frozen weights", torch.equal(local(saved), local(parameter))))


def _digest(tensor: Tensor) -> str:
    return digest_tensors([("", tensor)])[:32]
