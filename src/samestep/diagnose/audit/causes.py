"""The likely cause of a difference, from what was varied and the stage that differed."""

from typing import Literal

Varied = Literal["nothing", "processes", "resume"]

_OWN_GENERATOR = (
    "Draw from the global generators of torch, NumPy or random, which samestep keys by step and micro-batch."
)
_KERNEL = "an operation that is not deterministic, such as a custom kernel"
_NOT_SAVED = (
    "Give it state_dict and load_state_dict and list it in Checkpoints, or compute it from batch.step."
)

_CAUSES: dict[Varied, dict[str, str]] = {
    "nothing": {
        "start": "the weights or optimizer settings come from an unseeded source. Call samestep.init() "
        "before you build the model.",
        "data": "the dataset, collate_fn or post_process makes a generator that is not seeded, or "
        f"takes its order from a set or a folder listing. {_OWN_GENERATOR} Sort sets and listings.",
        "forward": f"the model or loss_fn has an unseeded generator of its own, or uses {_KERNEL}. "
        f"{_OWN_GENERATOR}",
        "gradient": f"backward uses {_KERNEL}, or a gradient hook has an unseeded generator.",
        "update": f"the optimizer or a buffer's update has an unseeded generator, or uses {_KERNEL}.",
        "steps": "the loop depends on the clock or on chance.",
    },
    "processes": {
        "start": "code outside Step changes the model or the learning rate on some ranks only, or reads the "
        "rank or the world size. Do the same on every process, and do not scale the learning rate by the "
        "world size.",
        "data": "the dataset or Loader reads the rank or the world size, or carries state from one sample to "
        "the next, such as a counter. batch_size is global.",
        "forward": "the model or loss_fn reads the rank or the world size, calls a collective, or carries "
        "state from one micro-batch to the next, such as a counter or a generator of its own. A "
        "micro-batch's loss must depend on that micro-batch alone.",
        "gradient": "a gradient hook or custom backward reads the rank or the world size, or carries state "
        "from one micro-batch to the next.",
        "update": "the optimizer, or a hook on it, looks across parameters, of which each process updates "
        "only some. Pass Step(shard_optimizer=False).",
        "steps": "the loop's length or branches follow the rank or the world size.",
    },
    "resume": {
        "start": "state outside the checkpoint, such as a count of the loop's own, or code that "
        f"changes the model after Checkpoints has loaded it. {_NOT_SAVED}",
        "data": f"the dataset, collate_fn or post_process has state outside the checkpoint. {_NOT_SAVED}",
        "forward": "the model or loss_fn uses state outside the checkpoint, such as a counter or a teacher "
        f"model. {_NOT_SAVED}",
        "gradient": f"a gradient hook uses state outside the checkpoint. {_NOT_SAVED}",
        "update": "the optimizer has state outside the checkpoint. Keep it in optimizer.state or in its "
        "parameter groups.",
        "steps": "the loop's position is outside the checkpoint. List the Loader in Checkpoints, and loop "
        "over loader.repeat(steps=N) or range(loader.epoch, N).",
    },
}


def likely_cause(varied: Varied, stage: str, *, ddp: bool, deterministic: bool) -> str:
    if ddp and varied == "processes" and stage in ("forward", "update"):
        return 'reduction="ddp" sums in an order that follows the number of processes. Use the default.'
    if not deterministic and varied == "nothing" and stage in ("forward", "gradient", "update"):
        return "init(deterministic=False) allows kernels that give other bits on each run."
    return _CAUSES[varied][stage]
