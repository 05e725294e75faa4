"""An epoch's running metrics, and the modules' modes, which Lightning's checkpoint lacks."""

from collections.abc import Iterable, Mapping
from typing import Any

from samestep.lightning import metrics
from samestep.lightning.metrics import MetricState
from samestep.lightning.tallies import Tallies

_OPTIONS = (
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)


def metric_states(tallies: Tallies, used_up: Iterable[Any] = ()) -> dict[str, Any]:
    empty = {id(each) for metric in used_up for each in metric.modules()}
    found = tallies.find_metrics().items()
    states = (
        (name, (metrics.empty if id(each) in empty else metrics.state_of)(each)) for name, each in found
    )
    return {name: (updates, _own_lists(values)) for name, (updates, values) in states}


def load_metric_states(tallies: Tallies, states: Mapping[str, Any]) -> None:
    for name, metric in tallies.find_metrics().items():
        if name in states and states[name][1].keys() == metric.metric_state.keys():
            metrics.put(metric, MetricState(*states[name]))


def logged_so_far(trainer: Any) -> dict[str, Any]:
    """What `self.log` has added up in this epoch's training, and the values that callbacks see."""
    results = [
        {
            "fx": each.meta.fx,
            "name": each.meta.name,
            "options": {name: getattr(each.meta, name) for name in _OPTIONS},
            "reduce_fx": each.meta.reduce_fx.__name__,
            "sync": (each.meta.sync.should, each.meta.sync.rank_zero_only),
            "state": tuple(metrics.state_of(each)),
            "latest": each._forward_cache,
        }
        for each in trainer.fit_loop.epoch_loop._results.values()
        if not each.has_reset and each.meta.sync.group is None
    ]
    connector = trainer._logger_connector
    shown = connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics
    return {"results": results, "shown": list(map(dict, shown)), "fx": connector._current_fx}


def load_logged(trainer: Any, state: Mapping[str, Any]) -> None:
    module, results, connector = (
        trainer.lightning_module,
        trainer.fit_loop.epoch_loop._results,
        trainer._logger_connector,
    )
    modules = dict(module.named_modules())
    for entry in state["results"]:
        (updates, values), (syncs, is_alone) = entry["state"], entry["sync"]
        value = values.get("value", modules.get(entry["options"]["metric_attribute"]))
        if value is None:
            continue
        syncing = {"sync_dist_fn": trainer.strategy.reduce, "sync_dist": False, "rank_zero_only": is_alone}
        options = entry["options"] | syncing | {"reduce_fx": entry["reduce_fx"], "batch_size": 1}
        results.log(entry["fx"], entry["name"], value, **options)
        result = results[f"{entry['fx']}.{entry['name']}"]
        metrics.put(result, MetricState(updates, values))
        result._forward_cache, result.meta.sync.should = entry["latest"], syncs
    shown = connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics
    for table, saved in zip(shown, state["shown"], strict=True):
        table.update(saved)
    connector._current_fx = state["fx"]


def _own_lists(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, list) else value for name, value in values.items()}
