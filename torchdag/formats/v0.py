"""Caffe's first format, where one flat `layer` inside each `layers` holds every option, rewritten as V1."""

from __future__ import annotations

from torchdag.errors import DefinitionError, suggest
from torchdag.formats.schema import Message, is_repeated

_WEIGHTED = ("num_output", "biasterm", "weight_filler", "bias_filler")
_WINDOW = ("kernelsize", "stride", "pad")
_SOURCE = ("source", "batchsize")
_DETECTION = ("det_fg_threshold", "det_bg_threshold", "det_fg_fraction", "det_context_pad", "det_crop_mode")
_TRANSFORM = ("scale", "meanfile", "cropsize", "mirror")

# Each type's V1 name, and the options that move to its block. Others are ignored, as in Caffe.
_TYPES: dict[str, tuple[str, tuple[str, ...]]] = {
    "accuracy": ("ACCURACY", ()),
    "bnll": ("BNLL", ()),
    "concat": ("CONCAT", ("concat_dim",)),
    "conv": ("CONVOLUTION", (*_WEIGHTED, *_WINDOW, "group")),
    "data": ("DATA", (*_SOURCE, "rand_skip")),
    "dropout": ("DROPOUT", ("dropout_ratio",)),
    "euclidean_loss": ("EUCLIDEAN_LOSS", ()),
    "flatten": ("FLATTEN", ()),
    "hdf5_data": ("HDF5_DATA", _SOURCE),
    "hdf5_output": ("HDF5_OUTPUT", ()),
    "im2col": ("IM2COL", ()),
    "images": ("IMAGE_DATA", (*_SOURCE, "rand_skip", "shuffle_images", "new_height", "new_width")),
    "infogain_loss": ("INFOGAIN_LOSS", ("source",)),
    "innerproduct": ("INNER_PRODUCT", _WEIGHTED),
    "lrn": ("LRN", ("local_size", "alpha", "beta", "k")),
    "multinomial_logistic_loss": ("MULTINOMIAL_LOGISTIC_LOSS", ()),
    "pool": ("POOLING", (*_WINDOW, "pool")),
    "relu": ("RELU", ()),
    "sigmoid": ("SIGMOID", ()),
    "softmax": ("SOFTMAX", ()),
    "softmax_loss": ("SOFTMAX_LOSS", ()),
    "split": ("SPLIT", ()),
    "tanh": ("TANH", ()),
    "window_data": ("WINDOW_DATA", (*_SOURCE, *_DETECTION)),
}
_RENAMED = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
    **{option: option.removeprefix("det_") for option in _DETECTION},
}


def upgrade_v0(net: Message) -> None:
    _fold_padding(net.layers)
    for layer in net.layers:
        if layer.HasField("layer"):
            _upgrade_layer(layer)


def _fold_padding(layers: Message) -> None:
    """A padding layer becomes the `pad` of each layer that reads it."""
    writers: dict[str, Message] = {}
    for layer in layers:
        for bottom in list(layer.bottom):
            if bottom in writers and writers[bottom].layer.type == "padding":
                _take_padding(layer, writers[bottom])
        writers.update(dict.fromkeys(layer.top, layer))
    for index in reversed(range(len(layers))):
        if layers[index].layer.type == "padding":
            del layers[index]


def _take_padding(reader: Message, padding: Message) -> None:
    where = f'layer "{reader.layer.name}" ({reader.layer.type}) reads the padding layer "{padding.layer.name}"'
    if reader.layer.type not in ("conv", "pool"):
        raise DefinitionError(f'{where}, which only a "conv" or a "pool" can do. Give it the blob before the padding.')
    counts = len(reader.bottom), len(padding.bottom), len(padding.top)
    if counts != (1, 1, 1):
        raise DefinitionError(
            f"{where}. It has {counts[0]} bottom(s), and the padding has {counts[1]} bottom(s) and {counts[2]} top(s). "
            "Give them one of each."
        )
    reader.layer.pad = padding.layer.pad
    reader.bottom[0] = padding.bottom[0]


def _upgrade_layer(layer: Message) -> None:
    old = layer.layer
    if old.type not in _TYPES:
        raise DefinitionError(
            f'layer "{old.name}" has the type "{old.type}", which Caffe\'s V0 format lacks.{suggest(old.type, _TYPES)} '
            f"Use one of padding, {', '.join(_TYPES)}."
        )
    kind, options = _TYPES[old.type]
    layer.type = type(layer).LayerType.Value(kind)
    for field, value in old.ListFields():
        name = field.name
        if name in options:
            set_field(getattr(layer, f"{kind.lower()}_param"), _RENAMED.get(name, name), value)
        elif name in _TRANSFORM:
            set_field(layer.transform_param, _RENAMED.get(name, name), value)
        elif name in ("name", "blobs", "blobs_lr", "weight_decay", f"{old.type}_param"):
            set_field(layer, name, value)
    layer.ClearField("layer")


def set_field(message: Message, name: str, value: object) -> None:
    """From a field of another message. A single size, as V0 has them, may go to a repeated field."""
    field = message.DESCRIPTOR.fields_by_name[name]
    if is_repeated(field):
        getattr(message, name).extend([value] if isinstance(value, int) else value)
    elif field.message_type:
        getattr(message, name).SetInParent()
        getattr(message, name).CopyFrom(value)
    else:
        setattr(message, name, value)
