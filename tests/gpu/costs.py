"""What a step holds on a device and when it waits for it, for CUDA and the second device alike."""

import atexit
import multiprocessing
import warnings
from pathlib import Path

import torch
from features import step_of
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import samestep as ss
from samestep.step.exchange import layout
from support.workloads import Augmented, Language, build, course, points, sentences

WAITING = ("mean over labels", "mean over tokens", "total and count", "mean over a mask")
_kept = []


def large_model():
    return nn.Sequential(nn.Linear(8, 1024), *(nn.Linear(1024, 1024) for _ in range(2)))


def square(model, micro_batch):
    return model(micro_batch[0]).square().mean()


def copies_held(device, room, later_room=None, micro_batches=32):
    """The digest, and the copies of the gradients on the device after 2, 3 and 33 steps.

    The device has so many copies of `room` beyond its first steps' peak, and `later_room` after 3.
    """
    layout.BUCKET_BYTES = 2**19
    with ss.init(device=device) as run:
        memory, model = torch.get_device_module(run.device), large_model().to(run.device)
        square(model, [torch.ones(2, 8, device=run.device)]).backward()  # cuBLAS takes its workspaces.
        model.zero_grad()
        size, before, copies = sum(p.nbytes for p in model.parameters()), memory.memory_allocated(), []
        step, peaks = ss.Step(model, torch.optim.SGD(model.parameters(), 0.1), square), []
        loader = ss.Loader(points(micro_batches), batch_size=micro_batches, micro_batches=micro_batches)
        for steps, free in (2, room), (3, later_room), (33 if later_room is not None else 3, None):
            digest = course(step, loader, steps)[0]
            copies.append((memory.memory_allocated() - before) / size)
            peaks.append(memory.max_memory_allocated())
            if free is not None:
                total = memory.get_device_properties(run.device).total_memory
                # Only told, since CUDA would enforce a limit on whole blocks.
                limit = (peaks[0] + free * size) / total
                memory.get_per_process_memory_fraction = lambda _, limit=limit: limit
            memory.reset_peak_memory_stats()  # As a script does that logs it.
        return digest, copies


def micro_batches_held(device, workers=0):
    """At the peak of a step, a step of one's own loop and an evaluation, each with 16."""
    with ss.init(device=device) as run:
        memory, model, peaks = torch.get_device_module(run.device), nn.Linear(8, 1), []
        data = TensorDataset(torch.ones(16, 8), torch.ones(16, 2**18))
        loader, step = (
            ss.Loader(data, batch_size=16, micro_batches=16, num_workers=workers),
            step_of(model, square),
        )

        def own_loop():
            for micro_batch in step.micro_batches(next(iter(loader))):
                step.backward(square(model, micro_batch))
            step.update()

        course(step, loader, 4)
        for work in (
            lambda: course(step, loader, 5),
            own_loop,
            lambda: ss.evaluate(model, loader, lambda *both: {"loss": square(*both)}),
        ):
            memory.reset_peak_memory_stats()
            before = memory.memory_allocated()
            work()
            peaks.append((memory.max_memory_allocated() - before) / 2**20)
        return peaks


def _mean_over_tokens(model, micro_batch):
    return F.cross_entropy(model(micro_batch[0]).flatten(0, 1), micro_batch[0].flatten())


def _mean_over_a_mask(model, micro_batch):
    return model(micro_batch[0])[micro_batch[0] >= 0].square().mean()


def waits_in_a_step(device, name, **options):
    """The files of samestep's that drain the device's queue in an ordinary step, once for each time."""
    with ss.init(device=device):
        if name in ("mean over labels", "total and count"):
            step, loader = build("vision" if name == "mean over labels" else "language", **options)
        else:
            step = step_of(Language(), _mean_over_tokens if name == "mean over tokens" else _mean_over_a_mask)
            loader = ss.Loader(sentences(), batch_size=32, micro_batches=4)
        course(step, loader, 9)  # The first steps are checked, which waits more often.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.get_device_module(device).set_sync_debug_mode("warn")
            (result,) = [step(batch) for batch in loader.repeat(steps=10)]
            torch.get_device_module(device).set_sync_debug_mode("default")
        assert not result.skipped
        files = [Path(each.filename) for each in caught if "called a synchronizing" in str(each.message)]
        return [file.name for file in files if file.is_relative_to(Path(ss.__file__).parent)]


def workers_at_exit(device):
    """Their exit codes. One that was not told to end is killed, after a wait."""
    with ss.init(device=device):
        loader = ss.Loader(Augmented(), batch_size=8, micro_batches=2, num_workers=2, pin_memory=True)
        _kept.extend((loader, batches := loader.repeat(), next(batches)))
    workers = multiprocessing.active_children()
    atexit._run_exitfuncs()
    return [worker.exitcode for worker in workers]
