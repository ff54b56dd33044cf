"""What each of two processes does for test_from_torch.py: train on half of each batch, and save the weights."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import torchdag as td


def train(rank=0, ranks=1, group=None):
    draws = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 1)).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=draws)
    batches = torch.randn(3, 8, 3, generator=draws, dtype=torch.float64)
    net, scope = td.from_torch(lambda x: {"loss": model(x).square().mean()}, batches[0])
    solver = td.Solver(net, scope, td.AdamW(lr=0.1), group=group)
    for batch in batches:
        solver.step([batch.chunk(ranks)[rank]])
    return net.state_dict(scope)


if __name__ == "__main__":
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    torch.save(train(rank, 2, dist.group.WORLD), f"{rank}.pt")
    dist.destroy_process_group()
