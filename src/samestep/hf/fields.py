"""Every field of TrainingArguments: it works, or is refused with a reason."""

import dataclasses
import os
from collections.abc import Callable
from textwrap import shorten
from typing import Any, NamedTuple

import transformers

from samestep.hf.internals import TESTED


class Refusal(NamedTuple):
    applies: Callable[[Any], object]
    reason: str


WORKING = {
    "the run": "output_dir num_train_epochs max_steps seed data_seed full_determinism use_cpu ddp_backend "
    "ddp_timeout local_rank do_train do_eval do_predict resume_from_checkpoint debug skip_memory_metrics",
    "the batch": "per_device_train_batch_size gradient_accumulation_steps train_sampling_strategy "
    "length_column_name remove_unused_columns label_names dataloader_drop_last dataloader_num_workers "
    "dataloader_pin_memory dataloader_prefetch_factor dataloader_multiprocessing_context",
    "the update": "learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim_args weight_decay "
    "adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm label_smoothing_factor",
    "the model": "bf16 fp16 bf16_full_eval fp16_full_eval tf32 activation_checkpointing "
    "activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs torch_compile "
    "torch_compile_backend use_liger_kernel liger_kernel_config use_cache neftune_noise_alpha "
    "torch_empty_cache_steps fsdp",
    "logging": "logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter "
    "include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to run_name project "
    "trackio_space_id trackio_bucket_id trackio_static_space_id",
    "evaluation": "eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only "
    "eval_on_start eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics "
    "batch_eval_metrics sortish_sampler predict_with_generate generation_max_length generation_num_beams "
    "generation_config",
    "saving": "save_only_model save_strategy save_steps save_total_limit enable_jit_checkpoint "
    "load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip "
    "restore_callback_states_from_checkpoint push_to_hub hub_token hub_private_repo hub_model_id "
    "hub_strategy hub_always_push hub_revision",
    "nothing left to tune": "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
    "ddp_static_graph dataloader_persistent_workers dataloader_in_order",
}


def _asks_more_than_sharding(config: Any) -> bool:
    """TrainingArguments has moved the options of `fsdp` here."""
    config = config if isinstance(config, dict) else {}
    options = ("cpu_offload", "xla", "cpu_ram_efficient_loading", "activation_checkpointing")
    is_partial = str(config.get("reshard_after_forward")).lower().startswith(("hybrid", "no_shard"))
    return is_partial or any(str(config.get(name, False)).lower() in ("true", "1") for name in options)


REFUSED = {
    "deepspeed": Refusal(
        bool,
        "Its sums follow the number of processes. Remove it: samestep shards the optimizer's state itself, "
        "and with fsdp=True the weights too.",
    ),
    "fsdp_config": Refusal(
        _asks_more_than_sharding,
        "samestep shards over all processes, on their devices: no offload, hybrid_shard, no_shard, xla or "
        "cpu_ram_efficient_loading. Set gradient_checkpointing in TrainingArguments instead.",
    ),
    "parallelism_config": Refusal(
        lambda config: config is not None, "samestep is data-parallel only. Remove it."
    ),
    "auto_find_batch_size": Refusal(
        bool, "The batch would follow the free memory. Choose per_device_train_batch_size yourself."
    ),
    "average_tokens_across_devices": Refusal(
        lambda value: not value, "A token's weight would follow the number of processes. Leave it True."
    ),
    "save_on_each_node": Refusal(
        bool, "Each process writes a share of a checkpoint. Use an output_dir that every host sees."
    ),
    "accelerator_config": Refusal(
        lambda config: config.split_batches,
        "With split_batches, a micro-batch's size would follow the number of processes. Leave it False.",
    ),
    "torch_compile_mode": Refusal(
        lambda mode: mode not in (None, "default"),
        "It chooses kernels by timing them, or reuses the memory of gradients. Leave it out.",
    ),
    "optim": Refusal(
        lambda name: "layerwise" in name or "lomo" in name,
        "It updates weights during backward, before the micro-batches' gradients are summed. Choose an "
        "optimizer that updates them in step().",
    ),
}


def unknown_fields() -> list[dataclasses.Field[Any]]:
    known = {*" ".join(WORKING.values()).split(), *REFUSED}
    return [f for f in dataclasses.fields(transformers.Seq2SeqTrainingArguments) if f.name not in known]


def check_fields(args: Any) -> None:
    for name, (applies, reason) in REFUSED.items():
        if hasattr(args, name) and applies(value := getattr(args, name)):
            shown = shorten(repr(getattr(value, "value", value)), 60, placeholder=" ...")
            raise ValueError(f"samestep.hf refuses {name}={shown}. {reason}")
    for field in unknown_fields():
        value = getattr(args, field.name, field.default)
        if value and value != field.default:
            raise ValueError(
                f"samestep.hf does not know {field.name}, which transformers {TESTED} lacks, so it may break "
                "the promise. Leave it at its default, or upgrade samestep."
            )
    for name in ("deepspeed", "fsdp"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() in ("1", "true"):
            raise ValueError(
                f"samestep.hf refuses {name} in accelerate's config, since its sums follow the number of "
                "processes. To shard the weights, pass TrainingArguments(fsdp=True)."
            )
