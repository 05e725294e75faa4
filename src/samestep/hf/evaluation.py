"""A Trainer's evaluation, with the batches and the results of one stock process, whatever the number."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import nested_concat, nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from samestep.frameworks.data import Source, evaluation_batches
from samestep.hf.data import data_seed, source_of
from samestep.hf.forward import Forwards
from samestep.hf.model import prepare
from samestep.hf.trl_metrics import TrlMetrics
from samestep.hf.update import fire
from samestep.hf.world import as_ranks, join
from samestep.nested import map_tensors
from samestep.step.passes.graph import compiling_each_shape

_PADDING = -100


@dataclass
class _Outcome:
    """Of one batch. `values` has what EvalPrediction takes."""

    samples: int
    values: dict[str, Any]


class EvaluationLoop:
    """Batches are dealt round-robin, and every process gets every batch's outcome, in order."""

    def __init__(self, trainer: Any, loss_only: bool, ignore_keys: list[str] | None) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._loss_only, self._ignore_keys = loss_only, ignore_keys
        self._context = join(args := trainer.args)
        if not trainer.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
            trainer.model.to(self._context.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
        self._model = prepare(trainer)
        self._forwards, self._trl_metrics = Forwards(trainer, self._context), TrlMetrics(trainer)

    def run(self, dataloader: Any, prefix: str, *, predicting: bool) -> EvalLoopOutput:
        trainer, args = self._trainer, self._args
        self._model.eval()
        if callable(getattr(trainer.optimizer, "eval", None)):
            trainer.optimizer.eval()
        trainer.callback_handler.eval_dataloader = dataloader
        names = ("losses", "predictions", "label_ids", "inputs")
        kept: dict[str, list[Any]] = {name: [] for name in names}
        samples, metrics = 0, {}
        for outcome, is_last in _with_last(self._outcomes(source_of(dataloader))):
            samples += outcome.samples
            for name, value in outcome.values.items():
                if value is not None and (name == "losses" or predicting or not args.batch_eval_metrics):
                    kept[name].append(value)
            if args.batch_eval_metrics:
                on_device = map_tensors(outcome.values, lambda tensor: tensor.to(self._context.device))
                metrics = self._metrics(on_device, compute_result=is_last)
        self._trl_metrics.merge(self._context.group)
        join_up = _joined if args.eval_do_concat_batches else list
        whole: dict[str, Any] = {
            name: nested_numpify(join_up(parts)) if (parts := kept.pop(name)) else None for name in names
        }
        metrics = denumpify_detensorize((metrics if args.batch_eval_metrics else self._metrics(whole)) or {})
        if (losses := whole["losses"]) is not None:
            losses = np.concatenate(losses) if isinstance(losses, list) else losses
            finite = np.isfinite(losses)
            counted = losses[finite] if args.logging_nan_inf_filter and finite.any() else losses
            metrics[f"{prefix}_loss"] = counted.mean().item()
        named = {k if k.startswith(f"{prefix}_") else f"{prefix}_{k}": v for k, v in metrics.items()}
        return EvalLoopOutput(whole["predictions"], whole["label_ids"], named, samples)

    def _outcomes(self, source: Source) -> Iterator[_Outcome]:
        context = self._context
        share, activity = slice(context.run.rank, None, context.run.world_size), context.group.activity
        batches = evaluation_batches(source, data_seed(self._args), share)
        while True:
            activity.phase = "evaluate"
            with self._forwards.in_turns("Trainer.evaluate()", list(islice(batches, 1))) as turns:
                own = [self._predict(*batch) for batch in turns]
            outcomes = list(chain(*context.group.gather("Trainer.evaluate()", own)))
            activity.phase, activity.advances = "user code", activity.advances + 1
            if not outcomes:
                return
            yield from outcomes
            fire(self._trainer, "on_prediction_step")

    def _predict(self, number: int, samples: int, inputs: Any) -> _Outcome:
        trainer, args, shown = self._trainer, self._args, None
        if "inputs" in args.include_for_metrics:
            main = getattr(trainer.model, "main_input_name", "input_ids")
            shown = map_tensors(inputs, _to_host) if args.batch_eval_metrics else inputs[main]
        compiling = compiling_each_shape(self._context.promise) if args.torch_compile else nullcontext()
        with (
            as_ranks(args),
            compiling,
            self._trl_metrics.collecting(),
            self._trl_metrics.apart(number),
            self._forwards.keyed("evaluate", number),
        ):
            loss, logits, labels = trainer.prediction_step(
                self._model, inputs, self._loss_only, ignore_keys=self._ignore_keys
            )
            if logits is not None and trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
        losses = None if loss is None else loss.repeat(samples)
        values = {"losses": losses, "predictions": logits, "label_ids": labels, "inputs": shown}
        return _Outcome(samples, map_tensors(values, _to_host))

    def _metrics(self, values: dict[str, Any], **options: bool) -> Any:
        compute, wanted = self._trainer.compute_metrics, self._args.include_for_metrics
        if compute is None or values["predictions"] is None or values["label_ids"] is None:
            return {}
        losses = values["losses"] if "loss" in wanted else None
        inputs = values["inputs"] if "inputs" in wanted else None
        return compute(EvalPrediction(values["predictions"], values["label_ids"], inputs, losses), **options)


def _joined(parts: list[Any]) -> Any:
    """By halves, since one by one would take quadratic time. It empties `parts`, to free them as it goes."""
    if len(parts) == 1:
        return parts.pop()
    half = len(parts) // 2
    first, second, parts[:] = parts[:half], parts[half:], []
    return nested_concat(_joined(first), _joined(second), padding_index=_PADDING)


def _to_host(value: Any) -> Any:
    """A copy, or a view would be sent with all that it is a view of."""
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _with_last(outcomes: Iterator[_Outcome]) -> Iterator[tuple[_Outcome, bool]]:
    held = next(outcomes, None)
    while held is not None:
        following = next(outcomes, None)
        yield held, following is None
        held = following
