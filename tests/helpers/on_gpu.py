"""What the tests of the CUDA path share: nets with their batches, a watch on the host, and one on kernels."""

import re
import sys
from contextlib import contextmanager

import cells
import torch
from nets import batch, residual_net
from torch import nn
from torch.nn import functional as F

import torchdag as td
from torchdag import layers as L
from torchdag.kernels import nvrtc


def noisy_net(**options):
    b = td.Builder("noisy")
    top = b.add(L.BatchNorm(), b.add(L.Convolution(num_output=3, kernel_size=3), b.input("x", (4, 2, 6, 6))))
    top = b.add(L.Dropout(), b.add(L.Pooling(kernel_size=2, stride=2), top))
    b.add(L.EuclideanLoss(), top, b.input("target", (4, 3, 2, 2)), name="loss")
    return b.build(**options)


def noisy_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(4, 2, 6, 6, generator=generator), "target": torch.rand(4, 3, 2, 2, generator=generator)}


def text_net(**options):
    """A loop with an Embed and a loss on labels inside it."""
    cell = cells.language_model()
    return td.unroll(cell.net, cell.states, cell.outputs).with_state(**options)


def text_batch(seed, frames=5):
    return cells.feeds_for(cells.language_model(), frames, seed=seed)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.embed, self.gates, self.head = nn.Embedding(7, 4), nn.Linear(8, 4), nn.Linear(4, 3)

    def cell(self, x, h):
        h = self.gates(torch.cat([x, h], 1)).tanh()
        return h, h

    def forward(self, word, label):
        x = self.embed(word)
        scores = self.head(td.scan(self.cell, x, torch.zeros_like(x[0]))[0])
        return {"loss": F.cross_entropy(scores.flatten(0, 1), label.flatten())}


def tagger_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "word": torch.randint(7, (5, 2), generator=generator),
        "label": torch.randint(3, (5, 2), generator=generator),
    }


def tagger_net(**options):
    return td.from_torch(Tagger(), **tagger_batch(0))[0].with_state(**options)


# For each name, what makes the net, and what draws a batch for a seed.
NETS = {
    "residual": (residual_net, lambda seed: batch(seed=seed)),
    "noisy": (noisy_net, noisy_batch),
    "text": (text_net, text_batch),
    "tagger": (tagger_net, tagger_batch),
}


def moved(feeds, device="cuda"):
    return {name: tensor.to(device) for name, tensor in feeds.items()}


@contextmanager
def no_waiting():
    """Whatever would wait for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def without_the_host():
    """Nothing may wait for the GPU, nor may the dispatcher call a Python function."""
    called, files = [], re.compile(r"/(twins/\w+|host|generated)\.py$")

    def note(frame, event, argument):
        if event == "call" and files.search(frame.f_code.co_filename) and frame.f_code.co_name != "as_outside":
            called.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        with no_waiting():
            yield
    finally:
        sys.setprofile(None)
    assert not called, called


def assert_stays_in_registers(source):
    """The kernel compiles for an A100 and an H100, and uses no local memory there."""
    for capability in (8, 0), (9, 0):
        log = nvrtc.compile_source(source, capability)[1]
        usage = re.findall(r"\d+ bytes (?:stack frame|spill stores|spill loads)", log)
        assert usage and all(it.startswith("0 ") for it in usage), f"{usage} on {capability} in:\n{source[-3000:]}"
