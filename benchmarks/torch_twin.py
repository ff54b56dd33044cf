"""A workload as a torch user would write it, with the same first parameters."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import torchdag as td


def _module(layer: td.Layer, shapes: list[tuple[int, ...]], tops: int) -> Callable[..., object]:
    match layer.type:
        case "InnerProduct":
            return nn.Linear(*shapes[0][::-1], bias=layer.bias_term)
        case "Convolution":
            geometry = layer.kernel_size[0], (*layer.stride, 1)[0], layer.pad[0]
            return nn.Conv2d(
                shapes[0][1] * layer.group, layer.num_output, *geometry, groups=layer.group, bias=layer.bias_term
            )
        case "Scale":  # with the BatchNorm before it
            return nn.BatchNorm2d(*shapes[0])
        case "LayerNorm":
            return nn.LayerNorm(shapes[0], layer.eps, bias=layer.bias_term)
        case "LRN":
            return nn.LocalResponseNorm(layer.local_size, layer.alpha)
        case "Pooling" if layer.global_pooling:
            return nn.AdaptiveAvgPool2d(1)
        case "Pooling":
            return nn.MaxPool2d(layer.kernel_size, layer.stride, layer.pad, ceil_mode=True)
        case "Eltwise":
            return torch.mul if layer.operation == "PROD" else torch.sub if layer.coeff else torch.add
        case "Slice":
            return lambda bottom: bottom.chunk(tops, 1)
        case "Concat":
            return lambda *bottoms: torch.cat(bottoms, 1)
    plain = {"ReLU": torch.relu_, "Sigmoid": torch.sigmoid, "TanH": torch.tanh}
    return (plain | {"SoftmaxWithLoss": nn.functional.cross_entropy})[layer.type]


class TorchTwin(nn.Module):
    def __init__(self, net: td.Net, scope: td.Scope) -> None:
        super().__init__()
        params, self.calls, self.owners = net.params(scope), [], nn.ModuleList()
        self.blobs: list[td.Blob] = []  # in the order of parameters()
        for it in net._definition.layers:
            if it.layer.type in ("Input", "BatchNorm"):
                continue
            blobs = params.get(it.name, [])
            call = _module(it.layer, [blob.shape for blob in blobs], len(it.tops))
            if blobs:
                self.owners.append(call.to(scope.device))
                self.blobs += blobs
            if it.layer.type == "InnerProduct" and len(net.shapes[it.bottoms[0]]) > 2:
                self.calls.append((nn.Flatten(), it.bottoms, it.bottoms[0]))
            self.calls.append((call, it.bottoms, it.tops if len(it.tops) > 1 else it.tops[0]))
        for parameter, blob in zip(self.parameters(), self.blobs, strict=True):
            parameter.data.copy_(blob.data)

    def forward(self, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        values = dict(feeds)
        for call, bottoms, top in self.calls:
            result = call(*[values[bottom] for bottom in bottoms])
            if type(top) is str:
                values[top] = result
            else:
                values.update(zip(top, result, strict=True))
        return values

    def check_gradients(self) -> None:
        """After a backward of both. The bound allows for ReLUs and maxima that rounding tips the other way."""
        # A bias that a later batch norm cancels has a gradient of zero, which both sides round their own way.
        floor = 1e-4 * max(parameter.grad.norm() for parameter in self.parameters())
        for parameter, blob in zip(self.parameters(), self.blobs, strict=True):
            error = (blob.diff - parameter.grad).norm() / max(parameter.grad.norm(), floor)
            assert error < 0.05, f"A gradient of shape {blob.shape} differs from torch's by {error:.2g}."
