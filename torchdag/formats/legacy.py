"""Older ways to write a net, rewritten as the current one."""

from __future__ import annotations

from torchdag.errors import DefinitionError
from torchdag.formats.schema import Message
from torchdag.formats.v0 import set_field, upgrade_v0

# The V1 types whose current name is not their words, capitalised and joined.
_IRREGULAR_TYPES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# V1 has a list for each of these, where there is now one ParamSpec for each parameter.
_PARAM_LISTS = {"param": "name", "blob_share_mode": "share_mode", "blobs_lr": "lr_mult", "weight_decay": "decay_mult"}
_DATA_BLOCKS = {"Data": "data_param", "ImageData": "image_data_param", "WindowData": "window_data_param"}


def upgrade(net: Message) -> None:
    if net.layers and net.layer:
        raise DefinitionError(
            f'the net mixes {len(net.layer)} "layer" block(s) with {len(net.layers)} of the old "layers", so their '
            'order is lost. Write them all as layer { type: "ReLU" ... }, or all as layers { type: RELU ... }.'
        )
    upgrade_v0(net)
    for old in net.layers:
        _upgrade_v1(old, net.layer.add())
    net.ClearField("layers")
    if net.input_shape or net.input_dim:
        _add_input_layer(net)
    elif net.input:
        _add_bare_inputs(net)
    for layer in net.layer:
        for shape in layer.input_param.shape if layer.type == "Input" else ():
            shape.dim[:] = [1 if size == -1 else size for size in shape.dim]  # converters write -1 for "any size"
        if layer.type == "BatchNorm" and len(layer.param) == 3:  # once the way to keep solvers off its statistics
            for spec in layer.param:
                spec.lr_mult = spec.decay_mult = 0


def _upgrade_v1(old: Message, layer: Message) -> None:
    for field, value in old.ListFields():
        if field.name == "type":
            kind = field.enum_type.values_by_number[value].name
            layer.type = _IRREGULAR_TYPES.get(kind, kind.title().replace("_", ""))
        elif field.name in _PARAM_LISTS:
            for index, item in enumerate(value):
                spec = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(spec, _PARAM_LISTS[field.name], item)
        else:
            set_field(layer, field.name, value)
    if layer.type in _DATA_BLOCKS:
        _move_transformation(getattr(layer, _DATA_BLOCKS[layer.type]), layer.transform_param)


def _move_transformation(block: Message, transform: Message) -> None:
    for name in ("scale", "mean_file", "crop_size", "mirror"):
        if block.HasField(name):
            setattr(transform, name, getattr(block, name))
            block.ClearField(name)


def _add_bare_inputs(net: Message) -> None:
    """Caffe drops an input that has no shape, so a layer may write that blob. For OpenCV it is a real input."""
    read = {bottom for layer in net.layer for bottom in layer.bottom}
    written = {top for layer in net.layer for top in layer.top if top not in layer.bottom}
    for name in reversed(net.input):  # a layer for each, so that a caller can give one a shape and not another
        if name in read and name not in written:
            net.layer.insert(0, type(net)().layer.add(name="input", type="Input", top=[name]))
    net.ClearField("input")


def _add_input_layer(net: Message) -> None:
    inputs = len(net.input)
    field, wanted = ("input_dim", 4 * inputs) if net.input_dim and not net.input_shape else ("input_shape", inputs)
    given = len(getattr(net, field))
    if given != wanted:
        raise DefinitionError(
            f"the net's inputs {list(net.input)} need {wanted} {field}, but it has {given}. "
            'Give each input: "name" one input_shape { dim: ... }, or four input_dim.'
        )
    shapes = [shape.dim for shape in net.input_shape] or [net.input_dim[i : i + 4] for i in range(0, given, 4)]
    net.layer.insert(0, type(net)().layer.add(name="input", type="Input", top=net.input))
    for shape in shapes:
        net.layer[0].input_param.shape.add(dim=shape)
    for name in ("input", "input_shape", "input_dim"):
        net.ClearField(name)
