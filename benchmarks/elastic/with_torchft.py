"""The same model under torchft, with a replica for each host. With `lighthouse`, its coordinator."""

import os
import signal
import sys
from datetime import timedelta

import torch
import torchft
from common import TIMEOUT, is_done, loss_of, network, samples
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

if sys.argv[2:] == ["lighthouse"]:
    server = LighthouseServer("0.0.0.0:29510", 1, 1000, heartbeat_timeout_ms=int(1000 * TIMEOUT))
    signal.pause()
model, data, patience = network(), samples(), timedelta(seconds=TIMEOUT)
plain = torch.optim.Adam(model.parameters())


def load(state):
    model.load_state_dict(state[0])
    plain.load_state_dict(state[1])


manager = torchft.Manager(
    group := torchft.ProcessGroupGloo(patience),
    load,
    lambda: (model.state_dict(), plain.state_dict()),
    min_replica_size=1,
    timeout=patience,
    replica_id=os.environ["SAMESTEP_HOST"],
    hostname=os.environ["ADDRESS"],
    checkpoint_transport=PGTransport(group, patience, torch.device("cpu")),
)
wrapped, optimizer = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, plain)
while True:
    optimizer.zero_grad()
    loss_of(wrapped, data[torch.randint(len(data), (8,))]).backward()
    optimizer.step()
    os.environ["WORLD_SIZE"] = str(manager.num_participants())  # For the log.
    is_done(manager.current_step())
