"""The private parts of transformers' Trainer that this package leans on."""

import inspect

import transformers

TESTED = "5.27.1"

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
}
# Parts of the stock loop, which ours replaces. A subclass's version would never run.
_BYPASSED = (
    *("_inner_training_loop", "_run_epoch", "_prepare_for_training", "_clip_grad_norm", "_wrap_model"),
    *("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
)


def check_transformers() -> None:
    for name, parameters in METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or not set(parameters) <= inspect.signature(method).parameters.keys():
            raise RuntimeError(
                f"samestep.hf needs Trainer.{name}({', '.join(parameters)}), which transformers "
                f"{transformers.__version__} does not have. Install transformers=={TESTED}, or upgrade "
                "samestep."
            )


def check_subclass(kind: type) -> None:
    for base in kind.__mro__:
        if base is not transformers.Trainer and not base.__module__.startswith("samestep.hf"):
            for name in filter(vars(base).__contains__, _BYPASSED):
                raise TypeError(
                    f"{base.__name__} overrides {name}, a part of the stock loop that samestep.hf replaces. "
                    "If the class is yours, move that code to compute_loss, training_step or a callback. "
                    "Otherwise it runs only on the stock Trainer."
                )
