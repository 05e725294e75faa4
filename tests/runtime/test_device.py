"""The rules for choosing a device, on real processes with made-up accelerators."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import samestep as ss
from samestep.launchers.placement import Placement
from samestep.runtime.devices.choice import select_device
from samestep.runtime.run import context_of
from support.processes import errors_on, run_on


def claim(visible, assigned=None, may_share=False):
    """`visible` holds, for each rank, a letter for each device that it sees."""
    with ss.init(device="cpu") as run, mock.patch("torch.accelerator") as accelerator:
        own = visible[run.rank]
        accelerator.device_count.return_value = len(own)
        module = SimpleNamespace(get_device_properties=lambda index: SimpleNamespace(uuid=own[index]))
        placement = Placement(
            "paddle", local_rank=run.local_rank, device_index=assigned and assigned[run.rank]
        )
        with mock.patch("torch.get_device_module", return_value=module):
            device = select_device(
                torch.device("cuda"), placement, context_of(run).group, may_share=may_share
            )
        accelerator.set_device_index.assert_called_once_with(device.index)
        return device.index


@pytest.mark.parametrize(
    ("visible", "options", "expected"),
    [
        (["ab", "ab", "ab"], {"hosts": "xyx"}, [0, 0, 1]),
        (["abc", "abc"], {"assigned": [2, 0]}, [2, 0]),
        (["a", "b"], {}, [0, 0]),
        (["a", "b"], {"assigned": [4, 5]}, [0, 0]),
        (["ab", "ab", "ab"], {"may_share": True}, [0, 1, 0]),
    ],
)
def test_the_device_follows_the_local_rank_or_the_launcher(visible, options, expected):
    assert run_on(len(visible), claim, visible, **options) == expected


@pytest.mark.parametrize(
    ("visible", "options", "words"),
    [
        (["ab"] * 3, {}, "runs 3 processes (LOCAL_WORLD_SIZE"),
        (["a", "a"], {}, "share on purpose with init(backend='gloo')"),
        (["ab", "ab"], {"assigned": [0, 5]}, "Rank 1 needs cuda:5, from the device that paddle assigns"),
    ],
)
def test_a_shortage_is_an_error_on_every_process(visible, options, words):
    assert all(words in output for output in errors_on(len(visible), claim, visible, **options))
