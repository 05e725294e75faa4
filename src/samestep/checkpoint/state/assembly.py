"""A checkpoint's manifest, from what each process has contributed."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from samestep.checkpoint.format.beside import describe
from samestep.checkpoint.format.manifest import Manifest, Part
from samestep.checkpoint.state.contents import Contribution
from samestep.checkpoint.store.folder import part_name
from samestep.errors import CheckpointError


def assemble(
    step: int,
    contributions: Sequence[Contribution],
    parts: Sequence[Part],
    environment: dict[str, object],
    trend: dict[str, Any],
    adapters: Mapping[str, object],
) -> Manifest:
    """`adapters` has peft's configs, by Step."""
    if any(contribution.dealt != contributions[0].dealt for contribution in contributions):
        raise CheckpointError(
            "The model's state_dict has other tensors on some processes, so they cannot share the save. "
            "Register a cache with persistent=False."
        )
    objects = contributions[0].objects
    for name, configs in adapters.items():
        objects[name]["adapters"] = configs
    for name in contributions[0].owned:
        objects[name]["owned"] = dict(
            sorted(item for contribution in contributions for item in contribution.owned[name].items())
        )
    patches = [contribution.patches for contribution in contributions]
    return Manifest(
        step=step,
        saved_at=datetime.now(UTC).isoformat(timespec="seconds"),
        processes=len(contributions),
        environment=environment,
        objects=objects,
        random=[contribution.random for contribution in contributions],
        files={part_name(rank): part for rank, part in enumerate(parts)},
        trend=trend,
        unlisted=contributions[0].unlisted,
        ranks=patches if any(patches) else [],
        beside=describe(contribution.beside for contribution in contributions),
    )
