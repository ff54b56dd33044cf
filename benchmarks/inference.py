"""`predict` at batch 1 beside the engines that are built for it, and how much of the machine's peak that uses."""

import math
from functools import partial
from pathlib import Path

import peers
import torch
from timing import seconds_per_call
from torch import Tensor
from training import Iteration, new_scope

import torchdag as td
from torchdag.kernels.panels import panel_width


def load(prototxt: Path) -> tuple[td.Net, td.Scope, dict[str, Tensor]]:
    """A deploy net with random weights, and one image."""
    net = td.Net.load(prototxt, phase="test")
    scope, (name,) = new_scope(net), net.inputs
    for blob in (blob for blobs in net.params(scope).values() for blob in blobs):  # deploy files have no fillers
        blob.data.uniform_(0.5, 1) if blob.data.dim() == 1 else blob.data.normal_(0, blob.data[0].numel() ** -0.5)
    return net, scope, {name: torch.randn(1, *net.shapes[name][1:])}


def contestants(prototxt: Path, net: td.Net, scope: td.Scope, feeds: dict[str, Tensor]) -> dict[str, Iteration]:
    """torchdag, and each peer that is installed."""
    (wanted,), (image,) = net.predict(scope, feeds).values(), feeds.values()
    calls = {"torchdag": partial(net.predict, scope, feeds)}
    for name, prepare in {
        "onnxruntime": partial(peers.onnx_predict, net, scope, image),
        "OpenVINO": partial(peers.openvino_predict, net, scope, image),
        "OpenCV": partial(peers.opencv_predict, prototxt, net, scope, image),
    }.items():
        with peers.skipping(name):
            calls[name] = prepare()
            torch.testing.assert_close(torch.tensor(calls[name]()).flatten(), wanted.flatten(), rtol=1e-2, atol=1e-6)
    return calls


def operations(net: td.Net, scope: td.Scope) -> int:
    """The multiplications and additions of one image's convolutions and products, as they are defined."""
    params = net.params(scope)
    products = [
        it for it in net._definition.layers if it.layer.type in ("Convolution", "InnerProduct") and it.name in params
    ]
    return sum(2 * math.prod(net.shapes[it.tops[0]][1:]) * math.prod(params[it.name][0].shape[1:]) for it in products)


def peak() -> float:
    """Operations per second in the best case: a product whose factors stay in the cache, by our kernel or torch's."""
    a, b, out, width = torch.randn(960, 256), torch.randn(256, 256), torch.empty(960, 256), panel_width(256)
    packed = b.unflatten(1, (-1, width)).movedim(1, 0).contiguous()
    calls = (
        partial(torch.ops.torchdag.gemm, a[None], packed[None], None, 0, out[None]),
        partial(torch.mm, a, b, out=out),
    )
    least = min(seconds_per_call(call, 20, torch.device("cpu")) for _ in range(50) for call in calls)
    return 2 * a.numel() * 256 / least
