"""Between weight files and a model of which each process may hold only its rows."""

import os
from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from samestep.errors import CheckpointError
from samestep.runtime.comm.joint_work import all_or_none
from samestep.runtime.run import require_context
from samestep.step.dtensors import is_sharded, local, own_rows, whole
from samestep.weights.layout import FileLayout
from samestep.weights.plain import save_weights
from samestep.weights.pretrained import Pretrained

_SAVING = "saving sharded weights"


def save_sharded_weights(
    state: Mapping[str, Tensor], location: str | os.PathLike[str], **metadata: str
) -> None:
    """A joint call, in which rank 0 writes the file as it gathers each tensor. A failure raises on all."""
    group = require_context(_SAVING).group

    def write() -> None:
        gathered = (whole(state[name], _SAVING, to=0) for name in FileLayout(state).places)
        try:
            if group.rank == 0:
                save_weights(state, location, lambda _: next(gathered), **metadata)
        finally:
            for _ in gathered:  # The others cannot know of a failure before the end.
                pass

    doing = f"Saving {os.fspath(location)} failed"
    all_or_none(CheckpointError, partial(group.gather, _SAVING), doing, write)


def load_into(model: nn.Module, location: str | os.PathLike[str], *, convert: bool) -> list[str]:
    """Each process reads its rows from a local file or folder. Returns the trained parameters that it lacks.

    With `convert`, the files may name and divide the tensors as `save_pretrained` does.
    """
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(name)
    rows = {tensor: own_rows(tensor) for tensor in names if is_sharded(tensor)}
    missing = dict(names)
    for tensor, values in Pretrained(location, model).rows_of(names, rows, convert=convert):
        local(tensor).copy_(values)
        missing.pop(tensor, None)
    return [own[0] for tensor, own in missing.items() if tensor.requires_grad]
