"""One rank of test_interop.py's DistributedDataParallel test. Arguments: the rank and a folder."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import structdrop_fast as sd

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
torch.manual_seed(rank)  # so the ranks drop different branches
branch = sd.DropConv2d(2, 2, 3, padding=1, dropout=sd.DropBlock2d(0.2, 2))
model = nn.Sequential(sd.DropLayer(branch, 0.5, mode="batch"), sd.DropLayer(nn.Conv2d(2, 2, 1), 1.0, mode="batch"))
parallel, optimiser = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
start = branch.weight.clone()
for _ in range(8):
    optimiser.zero_grad()
    parallel(torch.randn(3, 2, 5, 5)).square().mean().backward()
    optimiser.step()
assert not torch.equal(start, branch.weight)
if rank == 0:  # alone, so this must not wait for the other rank
    assert "plain passes" not in sd.MonteCarlo(parallel, 2).explain(torch.ones(1, 2, 5, 5))
torch.save(model.state_dict(), f"{folder}/{rank}.pt")
dist.barrier()
dist.destroy_process_group()
