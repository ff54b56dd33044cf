"""Train on two processes, each with half of every batch. They meet through a file, and talk over loopback.

Under torchrun, call `dist.init_process_group("gloo")` with no more arguments, and start no process yourself.
"""

import os
import tempfile

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import torchdag as td
from torchdag.layers import Accuracy, InnerProduct, ReLU, SoftmaxWithLoss

RANKS, BATCH = 2, 64


def build_net() -> td.Net:
    b = td.Builder("digits")
    x, label = b.input("x", (BATCH // RANKS, 64)), b.input("label", (BATCH // RANKS,))
    scores = b.add(InnerProduct(num_output=10), b.add(ReLU(), b.add(InnerProduct(num_output=128), x)))
    b.add(SoftmaxWithLoss(), scores, label, name="loss")
    b.add(Accuracy(), scores, label, name="accuracy", include=td.Rule(phase="test"))
    return b.build()


def train(rank: int, folder: str) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    seen, unseen = random_split(TensorDataset(images / 16, labels), [0.8, 0.2], torch.Generator().manual_seed(0))
    shard = DataLoader(seen, BATCH // RANKS, sampler=DistributedSampler(seen), drop_last=True)

    net = build_net()
    tests = [(net.with_state(phase="test"), DataLoader(unseen, len(unseen)))]
    solver = td.Solver(net, td.Scope(), td.Adam(lr=0.01), tests=tests, group=dist.group.WORLD)
    solver.solve(shard, max_iter=300)
    if rank == 0:
        print(f"test accuracy: {solver.test()[0]['accuracy']:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as meeting_place:
        torch.multiprocessing.spawn(train, (meeting_place,), RANKS)
