"""Older ways to write a net, rewritten as the current one."""

from __future__ import annotations

from torchdag.errors import DefinitionError
from torchdag.formats.schema import Message

OLD_LAYERS = (
    'the net is in Caffe\'s old V0 or V1 format ("layers", not "layer"), which torchdag cannot read yet. '
    "Convert it with Caffe's upgrade_net_proto_text; its weights load as they are."
)


def upgrade(net: Message) -> None:
    if net.layers:
        raise DefinitionError(OLD_LAYERS)
    if net.input or net.input_shape or net.input_dim:
        _add_input_layer(net)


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
