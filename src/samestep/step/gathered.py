"""`gathered`: a block in which a sharded model reads and writes as an unsharded one."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from samestep.overrides import overriding
from samestep.runtime.comm.collectives import noticing_collectives
from samestep.runtime.comm.errors import JobError
from samestep.step.sharding.model import Sharded, sharded_of


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """In this block, the parameters of a [sharded](sharding.md) model act as whole tensors.

    Every process enters it, between steps. Any of them may then read the parameters, copy the model or call
    it, while the others hand out their shards. All must make the same writes. A parameter is fetched when it
    is used. It is freed when nothing refers to it, or if it was written, at the end. With an unsharded
    model, the block does nothing.

    Example:
        ```py
        with ss.gathered(model):
            if run.is_main:
                print(model.generate(prompt), model.lm_head.weight.norm())
        ```
    """
    if (sharded := sharded_of(model)) is None or sharded.wholes.is_open:
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(sharded.wholes)
        # Every process comes to a collective, and until then some may need the others' shards.
        stack.enter_context(noticing_collectives(lambda _: _wait(sharded), with_barriers=True))
        stack.enter_context(overriding(type(model), __deepcopy__=_unsharded_copy))
        for module in (module for module in model.modules() if hasattr(module, "generation_config")):
            stack.enter_context(_generating_alone(module))
        sharded.wholes.refresh()
        sharded.wholes.is_open = True
        stack.callback(setattr, sharded.wholes, "is_open", False)
        try:
            yield
        except Exception as error:
            if not isinstance(error, JobError):
                _rest(sharded)
            raise
        _rest(sharded)


@contextmanager
def for_a_joint_call(model: nn.Module) -> Iterator[None]:
    """Inside `gathered`, for a call in which all processes take part with their shards."""
    if (sharded := sharded_of(model)) is None or not sharded.wholes.is_open:
        yield
        return
    _rest(sharded)
    with overriding(sharded.wholes, is_open=False):
        yield
        sharded.wholes.refresh()


def _wait(sharded: Sharded) -> None:
    if sharded.wholes.is_open:
        sharded.lockstep.serve()


def _rest(sharded: Sharded) -> None:
    if sharded.wholes.is_open:
        with overriding(sharded.wholes, is_open=False):
            sharded.lockstep.serve()
            sharded.wholes.write_back()


@contextmanager
def _generating_alone(module: Any) -> Iterator[None]:
    """transformers' `generate` would wait for the other processes at each token."""
    if "generate" in vars(module) or not hasattr(type(module), "generate"):
        yield
        return
    vars(module)["generate"] = partial(module.generate, synced_gpus=False)
    try:
        yield
    finally:
        del vars(module)["generate"]


def _unsharded_copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Without the classes, attributes and hooks that FSDP2 and samestep have added."""
    sharded = sharded_of(model)
    assert sharded is not None
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
    twins: dict[nn.Module, nn.Module] = {
        module: object.__new__(sharded.classes.get(module, type(module))) for module in model.modules()
    }
    memo.update({id(module): twin for module, twin in twins.items()})
    for module, twin in twins.items():
        own = {
            name: value for name, value in vars(module).items() if name not in sharded.added.get(module, ())
        }
        if isinstance(generate := own.get("generate"), partial) and "synced_gpus" in generate.keywords:
            del own["generate"]
        for name, table in own.items():
            if name.endswith("_hooks") and isinstance(table, dict):
                own[name] = type(table)(item for item in table.items() if not _is_added(item[1]))
        vars(twin).update(copy.deepcopy(own, memo))
    return twins[model]


def _is_added(hook: Any) -> bool:
    for inner in ("hook", "__wrapped__", "func"):
        hook = getattr(hook, inner, hook)
    return getattr(hook, "__module__", "").startswith(("samestep.", "torch.distributed.fsdp."))
