"""MemoryData: batches from arrays that the caller has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.data.base import float_type
from torchdag.data.sampling import BatchId
from torchdag.data.transform import Transform, Transforming
from torchdag.dense import plain_tensors
from torchdag.errors import RunError
from torchdag.layers.base import Context, Shape
from torchdag.layers.options import check_ints
from torchdag.layers.registry import register_layer
from torchdag.net import Net, graph_of
from torchdag.runtime.feeds import by_name, take_feeds
from torchdag.scope import Scope


class _Arrays(NamedTuple):
    data: Tensor
    labels: Tensor
    transform: Transform | None


@register_layer
class MemoryData(Transforming):
    """Goes round the arrays that `set_arrays` gave it."""

    batch_size: int
    channels: int
    height: int
    width: int

    option_blocks = ("transform_param", "memory_data_param")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ints(self, "batch_size", "channels", "height", "width", least=1)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [(self.batch_size, self.channels, self.height, self.width), (self.batch_size,)][:tops]

    def forward(self, ctx: Context) -> list[Tensor]:
        if (arrays := ctx.cursor.state) is None:
            raise RunError("It has no data. Call torchdag.data.set_arrays(net, scope, data, labels), or feed its tops.")
        batch_id = BatchId.of(ctx.cursor)
        positions = batch_id.positions(self.batch_size)
        rows = torch.arange(positions.start, positions.stop, device="cpu") % len(arrays.data)
        data = arrays.data[rows]
        if arrays.transform is not None:
            images = data.to("cpu", torch.promote_types(ctx.dtype, torch.float32)).numpy()
            images = arrays.transform(images, batch_id.seed, positions, lambda _: "each row of the data")
            data = torch.from_numpy(images)
        return [data, arrays.labels[rows]][: len(ctx.top_shapes)]


def set_arrays(
    net: Net,
    scope: Scope,
    data: Any,
    labels: Any,
    layer: str | None = None,
    *,
    transform: bool = False,
    copy: bool = True,
) -> None:
    """Give a MemoryData layer copies of the arrays, and start at their first row. Of several, name the `layer`.

    As in pycaffe, the data is used as it is, unless `transform` asks for the layer's `transform_param`.
    With `copy=False` the layer sees later changes to contiguous arrays.
    """
    found = {node.name: (node, node.layer) for node in graph_of(net).nodes if isinstance(node.layer, MemoryData)}
    if layer not in found and not (layer is None and len(found) == 1):
        raise RunError(f"set_arrays needs the name of one of the net's MemoryData layers {list(found)}, not {layer!r}.")
    node, options = found[layer or next(iter(found))]
    cursor = net.cursor(scope, node.name)
    given = {"data": data, "labels": labels}
    data, labels = by_name(given, take_feeds(given)[0]).values()

    shape, transformer = tuple(data.shape[1:]), None
    if transform and len(shape) == 3:
        transformer = options.transform(node.training, float_type(scope.dtype))
        shape = transformer.top_shape(shape, f"{node}: each row of the data")
    wanted = options.channels, options.height, options.width
    if shape != wanted or not len(data):
        raise RunError(f"{node} needs one or more rows of shape {wanted}, but the data is {tuple(data.shape)}.")
    if labels.shape[:1] != data.shape[:1] or labels.numel() != len(data):
        raise RunError(
            f"{node} needs one label for each of {len(data)} rows, but the labels are {tuple(labels.shape)}."
        )
    with cursor.lock, plain_tensors():
        data, labels = (tensor.clone() if copy else tensor.detach() for tensor in (data, labels.flatten()))
        cursor.state, cursor.calls = _Arrays(data, labels, transformer), 0
