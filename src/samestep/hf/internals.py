"""The private names of transformers' and TRL's trainers that we use. Each fails loudly if it goes."""

import inspect
import re
import sys
from collections.abc import Container
from importlib.metadata import version
from typing import Any

import transformers

TESTED, TESTED_TRL = "5.27.1", "1.20.0"

# Each with the parameters that we pass or receive. We replace the first five, and call the others.
METHODS = {
    "_inner_training_loop": ("resume_from_checkpoint", "trial", "ignore_keys_for_eval"),
    "_save_checkpoint": ("model", "trial"),
    "_move_model_to_device": ("model", "device"),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_best_model": (),
    "_init_training_state": (
        *("max_steps", "num_update_steps_per_epoch", "num_train_epochs", "resume_from_checkpoint", "trial"),
    ),
    "_maybe_log_save_evaluate": (
        *("tr_loss", "grad_norm", "model", "trial", "epoch"),
        *("ignore_keys_for_eval", "start_time", "learning_rate"),
    ),
    "_finalize_training": ("trial", "num_train_samples", "start_time"),
    "_evaluate": ("trial", "ignore_keys_for_eval", "skip_scheduler"),
    "_get_learning_rate": (),
    "_get_output_dir": ("trial",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_track_num_input_tokens": ("inputs",),
    "save_model": ("_internal_call",),
}
# We set these, which would raise nothing if the stock code no longer read them.
_ATTRIBUTES = {
    transformers.Trainer: (
        *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_created_lr_scheduler"),
        "_initial_num_input_tokens_seen",
    ),
    transformers.Seq2SeqTrainer: ("_gen_kwargs",),
}
# Parts of the stock loop, which ours replaces. A subclass's version would never run.
_BYPASSED = (
    *("_inner_training_loop", "_run_epoch", "_prepare_for_training", "_clip_grad_norm", "_wrap_model"),
    *("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
)
_ON_POLICY = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer", "SDFTTrainer", "SDPOTrainer")
_ONLY_STOCK = {
    **dict.fromkeys(
        ("GOLDTrainer", "IWOPDTrainer"), "keeps rollouts across micro-batches in a way of its own"
    ),
    **dict.fromkeys(
        ("AsyncGRPOTrainer", "AsyncDistillationTrainer", "ServerDistillationTrainer"),
        "trains on a server's answers, which follow its load",
    ),
}
# It loads the adaptive entropy's state, which our checkpoint has.
_NOT_NEEDED = {("trl.trainer.grpo_trainer", "_load_optimizer_and_scheduler")}


def check_transformers() -> None:
    for name, parameters in (dict.fromkeys(_BYPASSED, ()) | METHODS).items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or not set(parameters) <= inspect.signature(method).parameters.keys():
            raise _gone(f"Trainer.{name}({', '.join(parameters)})", "transformers", TESTED)
    for kind, names in _ATTRIBUTES.items():
        used = set(re.findall(r"self\.(_\w+)", inspect.getsource(sys.modules[kind.__module__])))
        if lacking := set(names) - used:
            raise _gone(f"{kind.__name__}.{min(lacking)}", "transformers", TESTED)


def check_trl_methods(kind: type, args: Any) -> None:
    base, precomputes = _trl_base(kind), getattr(args, "precompute_ref_log_probs", False)
    if base and precomputes and not hasattr(base, "_precompute_ref_logps"):
        raise _gone(f"{base.__name__}._precompute_ref_logps", "trl", TESTED_TRL)


def home_of_trl_metrics(trainer: Any) -> str | None:
    """The attribute in which it notes them. TRL's stable trainers agree on one."""
    lacking = [name for name in ("_metrics", "_total_train_tokens") if not hasattr(trainer, name)]
    if lacking and (base := _trl_base(type(trainer))):
        raise _gone(f"{base.__name__}.{lacking[0]}", "trl", TESTED_TRL)
    if not any(base.__module__.startswith("trl.") for base in type(trainer).__mro__):
        return None
    return next((name for name in ("_metrics", "_stored_metrics", "stats") if hasattr(trainer, name)), None)


def keeps_rollouts(trainer: Any) -> bool:
    """Whether it is one of TRL's on-policy trainers."""
    if (known := _trl_class_among(type(trainer), _ON_POLICY)) is None:
        return False
    for name in ("_step", "_buffered_inputs"):
        if not hasattr(trainer, name):
            raise _gone(f"{known}.{name}", "trl", TESTED_TRL)
    return True


def _trl_class_among(kind: type, names: Container[str]) -> str | None:
    bases = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl."))
    return next(filter(names.__contains__, bases), None)


def _trl_base(kind: type) -> type | None:
    """The stable trainer of TRL's that it is or extends."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith("trl.trainer."))
    return next((base for base in bases if not base.__name__.startswith(("_", "Base"))), None)


def _gone(name: str, package: str, tested: str) -> RuntimeError:
    return RuntimeError(
        f"samestep.hf needs {name}, which {package} {version(package)} does not have. Install "
        f"{package}=={tested}, or upgrade samestep."
    )


def check_subclass(kind: type) -> None:
    if refused := _trl_class_among(kind, _ONLY_STOCK):
        raise TypeError(
            f"{refused} {_ONLY_STOCK[refused]}, so it runs only on the stock Trainer. GRPOTrainer, "
            "GKDTrainer and DistillationTrainer work."
        )
    for base in kind.__mro__:
        if base is not transformers.Trainer and not base.__module__.startswith("samestep.hf"):
            for name in filter(vars(base).__contains__, _BYPASSED):
                if (base.__module__, name) in _NOT_NEEDED:
                    continue
                raise TypeError(
                    f"{base.__name__} overrides {name}, a part of the stock loop that samestep.hf replaces. "
                    "If the class is yours, move that code to compute_loss, training_step or a callback. "
                    "Otherwise it runs only on the stock Trainer."
                )
