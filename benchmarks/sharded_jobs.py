"""What the two scripts on sharding share: a Llama, its data, and processes that report back."""

import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from contestant import _variables

# Holes in glibc's heap would hide what sharding saves.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def llama(width, layers, vocabulary):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 27 // 10 // 64 * 64,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def token_rows(rows, length, vocabulary):
    import torch

    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))


def loss_fn(model, tokens):
    return model(tokens, labels=tokens).loss


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def launch(script, hosts, *arguments, status=0, tune_allocator=True):
    """What each process passed to `report`. `hosts` has each rank's network namespace, or None."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory(prefix="samestep-bench-") as folder,
        Path(folder, "log").open("w+") as log,
    ):
        reports, processes = [Path(folder, str(rank)) for rank in range(len(hosts))], []
        try:
            for rank, host in enumerate(hosts):
                command = [sys.executable, script, "--worker", json.dumps(arguments)]
                variables = _variables(rank, hosts, port) | {"REPORT": str(reports[rank])}
                processes.append(
                    subprocess.Popen(
                        ["ip", "netns", "exec", host, *command] if host else command,
                        env=os.environ | variables | (_ALLOCATOR if tune_allocator else {}),
                        stdout=log,
                        stderr=log,
                    )
                )
            statuses = [process.wait() for process in processes]
        finally:
            for process in processes:
                process.kill()
        if status not in statuses or not all(map(Path.exists, reports)):
            log.seek(0)
            raise RuntimeError(f"A job ended with {statuses}:\n{log.read()}")
        return [json.loads(path.read_text()) for path in reports]


def report(**facts):
    Path(os.environ["REPORT"]).write_text(json.dumps(facts))
