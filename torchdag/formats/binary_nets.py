"""The definition in a binary NetParameter, such as a caffemodel that Caffe wrote."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from torchdag.errors import Error, FileError
from torchdag.formats import extensions
from torchdag.formats.files import FilePath, is_binary, known_mistake, read_bytes
from torchdag.formats.schema import Message
from torchdag.layers.registry import layer_types


def binary_to_text(data: bytes, path: FilePath) -> str:
    """The net as a prototxt, without its weights."""
    try:
        net = extensions.messages()["NetParameter"].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise FileError(f"{path} is not a net, or is cut short, or is from a fork of Caffe.") from None
    layers = [*net.layers, *net.layer]
    if not any(layer.top for layer in layers):
        raise FileError(f"{path} holds {'only weights, and ' if layers else ''}no definition of a net.")
    for layer in (*layers, *(old.layer for old in net.layers if old.HasField("layer"))):
        layer.ClearField("blobs")
    # Forks give Caffe's field numbers other meanings, and a misread option changes the results in silence.
    if not _survives_as_text(net) or any(map(_has_foreign_block, net.layer)):
        odd = [layer for layer in net.layers if not _survives_as_text(layer)]
        odd += [layer for layer in net.layer if not _survives_as_text(layer) or _has_foreign_block(layer)]
        where = f'layer "{odd[0].name}"' if odd else "the net"
        raise FileError(f"{path}: {where} has fields that Caffe's own schema does not explain, as from a fork.")
    if rounded := [layer.name for layer in layers if layer.pooling_param.HasField("round_mode")]:
        warnings.warn(
            f"{path}: the layer(s) {rounded} have a round_mode, whose field some forks of Caffe use for ceil_mode, "
            "with the opposite meaning. If the file is from such a fork, load its prototxt instead.",
            stacklevel=4,
        )
    _lift_phase(net)
    _remove_inserted_splits(net)
    return text_format.MessageToString(net)


@contextmanager
def suspecting_a_swap(path: FilePath) -> Iterator[None]:
    """Whatever is wrong with the net in a binary file, the likely cause is that a prototxt was meant."""
    try:
        yield
    except Error as error:
        head = read_bytes(path, 4096) if isinstance(path, (str, os.PathLike)) and os.path.isfile(path) else b""
        if known_mistake(head) or not is_binary(head):
            raise
        raise type(error)(
            f"{error}\nThis is a binary file. Give the net's prototxt: are the prototxt and caffemodel paths swapped?"
        ) from error.__cause__


def _lift_phase(net: Message) -> None:
    """Gives the net its phase. Caffe saves the layers that it kept, each stamped with that, but not the state."""
    if net.layer and all(layer.HasField("phase") for layer in net.layer) and not net.HasField("state"):
        net.state.phase = Counter(layer.phase for layer in net.layer).most_common(1)[0][0]
        for layer in net.layer:
            layer.ClearField("include")
            layer.ClearField("exclude")
            if layer.phase == net.state.phase:
                layer.ClearField("phase")


def _remove_inserted_splits(net: Message) -> None:
    """Caffe saves its own Splits too. Each took over its blob's loss weight, which a loss would then count again."""
    origins: dict[str, tuple[Message, int]] = {}  # by the name that Caffe gives the Split of a top
    blobs: dict[str, str] = {}
    inserted = []
    for position, layer in enumerate(net.layer):
        if layer.type == "Split" and layer.name in origins and all(top.startswith(layer.name) for top in layer.top):
            writer, index = origins[layer.name]
            blobs.update(dict.fromkeys(layer.top, writer.top[index]))
            if any(layer.loss_weight):
                writer.loss_weight.extend([0] * (len(writer.top) - len(writer.loss_weight)))
                writer.loss_weight[index] = sum(layer.loss_weight)
            inserted.append(position)
        else:
            layer.bottom[:] = [blobs.get(bottom, bottom) for bottom in layer.bottom]
            origins.update({f"{top}_{layer.name}_{index}_split": (layer, index) for index, top in enumerate(layer.top)})
    for position in reversed(inserted):
        del net.layer[position]


def _survives_as_text(message: Message) -> bool:
    """Whether the message survives a trip through text. Unknown fields do not, nor do names that are not UTF-8."""
    with suppress(text_format.ParseError, ValueError):
        copy = text_format.Parse(text_format.MessageToString(message), type(message)())
        return bool(copy.SerializePartialToString() == message.SerializePartialToString())
    return False


def _has_foreign_block(layer: Message) -> bool:
    cls = layer_types().get(layer.type)
    blocks = {field.name for field, _ in layer.ListFields() if field.name.endswith("_param")}
    return cls is not None and not blocks <= {*cls.option_blocks, "transform_param", "loss_param"}
