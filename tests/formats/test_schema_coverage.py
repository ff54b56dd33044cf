"""Each field of each layer's blocks in Caffe's schema is an option of that layer, with Caffe's default."""

import pytest

from torchdag.formats import schema
from torchdag.formats.fields import MISSING, options_of
from torchdag.formats.prototxt import parse_net
from torchdag.layers.registry import layer_types

BLOCKS = schema.messages("caffe.proto")["LayerParameter"].DESCRIPTOR.fields_by_name
TYPES = {name: cls for name, cls in layer_types().items() if cls.__module__.rpartition(".")[0] == "torchdag.layers"}

KERNEL_CHOICES = {"engine", "force_nd_im2col", "conv_algorithm", "conv_algos_override", "cudnn_convolution_algo_seeker"}
# Caffe ignores a loss_param on these, so it is refused where it would promise something else.
BATCH_LOSSES = {"ContrastiveLoss", "EuclideanLoss", "HingeLoss", "MultinomialLogisticLoss"}
VALUES = {"num_output": 3, "local_size": 3, "group": 3, "pad": 1, "pad_h": 1, "pad_w": 1, "kernel_size": 3}
FIELDS = [
    pytest.param(kind, block, field, id=f"{kind}.{field.name}")
    for kind, cls in TYPES.items()
    for block in cls.option_blocks
    if block in BLOCKS and not (kind in BATCH_LOSSES and block == "loss_param")
    for field in BLOCKS[block].message_type.fields
]


def settings(field):
    """The texts to try for a field, each with the option's value that it stands for."""
    if field.enum_type:
        return {value.name: value.name for value in field.enum_type.values}
    if field.message_type:
        return {"{ value: 2 }" if field.message_type.name == "FillerParameter" else "{ dim: 2 }": None}
    if field.type == field.TYPE_BOOL:
        return {"true": True, "false": False}
    if field.type == field.TYPE_STRING:
        return {'"a"': "a"}
    number = 0.5 if field.type == field.TYPE_FLOAT else VALUES.get(field.name, 2)
    return {str(number): number}


def read(kind, block, field, text):
    """The layer with this field set, and those that it cannot do without."""
    options, fields = options_of(TYPES[kind]), field.containing_type.fields_by_name
    names = {name for name in fields if name in options and options[name].absent is MISSING}
    if field.name.endswith(("_h", "_w")):
        names |= {field.name[:-1] + "h", field.name[:-1] + "w"}
    if "kernel_size" in fields and "kernel_h" not in names and (field.name, text) != ("global_pooling", "true"):
        names.add("kernel_size")
    given = {name: next(iter(settings(fields[name]))) for name in names} | {field.name: text}
    body = " ".join(f"{name}: {value}" for name, value in given.items())
    return parse_net(f'layer {{ type: "{kind}" {block} {{ {body} }} }}').layers[0].layer


@pytest.mark.parametrize(("kind", "block", "field"), FIELDS)
def test_every_field_is_accepted_with_caffes_default(kind, block, field):
    for text, value in settings(field).items():
        layer = read(kind, block, field, text)
        if field.name in KERNEL_CHOICES:
            assert not hasattr(layer, field.name)
        elif field.message_type:
            assert getattr(layer, field.name) != options_of(TYPES[kind])[field.name].absent
        else:
            assert getattr(layer, field.name) in (value, (value,))
    option = options_of(TYPES[kind]).get(field.name)
    if option and field.has_default_value and option.absent not in (None, MISSING):
        enum = field.enum_type
        default = enum.values_by_number[field.default_value].name if enum else pytest.approx(field.default_value)
        assert option.absent == default


def test_every_block_of_caffes_master_branch_has_a_layer():
    used = {block for cls in TYPES.values() for block in cls.option_blocks}
    unused = {name for name, field in BLOCKS.items() if 100 <= field.number <= 148} - used
    assert {name for name in unused if not name.endswith("data_param")} == {
        "transform_param",
        "hdf5_output_param",
        "python_param",
    }
