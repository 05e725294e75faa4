"""Builds the parts of a `Step` from its arguments, and has the processes agree on them."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from torch import nn

from samestep import observers
from samestep.arguments import flag, one_of, whole_number
from samestep.runtime.run import require_context
from samestep.step import validation
from samestep.step.dtensors import broadcast_unsharded
from samestep.step.optim.optimizers import Optimizers
from samestep.step.optim.updater import is_known_to_shard
from samestep.step.parts import StepParts
from samestep.step.passes.passes import setup_for
from samestep.step.passes.saved_state import JoinedState, SavedPassState
from samestep.step.preparation import SAME_SCRIPT
from samestep.step.seed import StepSeed
from samestep.step.sharding import refusals
from samestep.step.skips import Skips
from samestep.step.state import StepState

_numbers = count()


def assemble(
    model: nn.Module,
    optimizer: Any,
    loss_fn: Any,
    *,
    scheduler: Any,
    clip_norm: float | None,
    precision: str,
    scaler: Any,
    max_skips: int | None,
    shard_optimizer: bool | None,
    reduction: str,
    recheck_every: int | None,
    ddp_options: Mapping[str, Any],
) -> StepParts:
    """A joint call."""
    context = require_context("Step")
    given, schedulers = validation.as_list(optimizer), validation.as_list(scheduler)
    validation.check_model(model, one_of("reduction", reduction, ("exact", "ddp")))
    validation.check_optimizers(given)
    validation.check_schedulers(schedulers)
    validation.check_options(loss_fn, clip_norm, recheck_every, reduction, ddp_options)
    scaler, skips = validation.choose_scaler(scaler, precision), Skips(context, max_skips)
    every = None if recheck_every is None else whole_number("recheck_every", recheck_every, 1)
    divided = None if shard_optimizer is None else flag("shard_optimizer", shard_optimizer)
    if (sharded := refusals.checked_sharding(model)) is None:
        model.to(context.device)
    else:
        refusals.check_step(model, given, reduction, divided)
        divided = divided if all(map(is_known_to_shard, given)) else True

    optimizers = Optimizers(model, given, context.group, sharded=divided)
    setup = setup_for(context, model, loss_fn, precision, scaled=scaler is not None)
    pass_state, seed = SavedPassState(setup.buffers, setup.outside), StepSeed(context, setup.streams)
    observing = list(observers.for_every_step)
    others = JoinedState([pass_state, setup.weighting, setup.ranks, seed, skips], observing)
    parts = StepParts(
        context=context,
        number=next(_numbers),
        model=model,
        loss_fn=loss_fn,
        optimizers=optimizers,
        scaler=scaler,
        sharded=sharded,
        setup=setup,
        pass_state=pass_state,
        seed=seed,
        skips=skips,
        state=StepState(model, optimizers, schedulers, scaler, others),
        observers=observing,
        recheck_every=every,
    )

    facts = {
        "precision": precision,
        "clip_norm": clip_norm,
        "reduction": reduction,
        "recheck_every": recheck_every,
        "whether the model is sharded": sharded is not None,
    }
    context.group.agree("Step()", facts | parts.identity(), SAME_SCRIPT.format("model and Step"))
    broadcast_unsharded(context.group, "Step()", model)
    setup.buffers.join_other_steps()
    if reduction == "ddp":
        parts.use_ddp(ddp_options)
    return parts
