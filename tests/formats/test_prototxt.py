import pytest

import torchdag as td
from torchdag.formats.prototxt import format_net, parse_net
from torchdag.layers.definition import ParamSpec, Rule, State

NET = """\
name: "small"
# A comment.
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 dim: 4 dim: 4 } } }
layer {
  name: "fc" type: "InnerProduct" bottom: "x" top: "y"
  inner_product_param { num_output: 5 bias_term: false }
}
"""


def load(tmp_path, data):
    path = tmp_path / "my net é.prototxt"
    path.write_bytes(data)
    return td.Net.load(path)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(NET.encode("utf-8-sig"), id="bom"),
        pytest.param(NET.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(NET.replace("\n", "\r").encode(), id="cr"),
        pytest.param(NET.replace('"', "'").encode(), id="single quotes"),
        pytest.param(NET.replace("false", "False").encode(), id="False"),
        pytest.param(NET.replace("A comment", "卷积层").encode("gbk"), id="gbk comment"),
        pytest.param(NET.replace("A comment", "réseau").encode("latin-1"), id="latin-1 comment"),
        pytest.param(NET.replace('top: "y"', 'top: "y" pooling_param { pool: AVE }').encode(), id="foreign block"),
    ],
)
def test_variations_read_like_the_clean_file(tmp_path, data):
    assert load(tmp_path, data).to_prototxt() == td.Net.parse(NET).to_prototxt()


def test_a_saved_net_loads_again(tmp_path):
    td.Net.parse(NET.replace('"y"', r'"é \"y\""')).save(tmp_path / "net.prototxt")
    assert td.Net.load(tmp_path / "net.prototxt").shapes['é "y"'] == (2, 5)


def test_every_part_of_a_definition_survives():
    net = parse_net("""
        name: "all" force_backward: true state { phase: TRAIN level: 2 stage: "a" stage: "b" }
        layer {
          name: "twice" type: "ReLU" bottom: "x" top: "y" phase: TEST loss_weight: 0.1 propagate_down: false
          param { name: "w" lr_mult: 0 share_mode: PERMISSIVE } param { } param { decay_mult: 1 }
          include { phase: TRAIN min_level: 0 stage: "a" not_stage: "c" } exclude { max_level: -1 } exclude { }
        }
        layer { name: "twice" type: "ReLU" }
        layer { type: "ReLU" }
    """)
    first = net.layers[0]
    assert (net.name, net.force_backward, net.state) == ("all", True, State("train", 2, ("a", "b")))
    assert [layer.name for layer in net.layers] == ["twice", "twice", ""]
    assert (first.phase, first.loss_weights, first.propagate_down) == ("test", (0.1,), (False,))
    assert first.params == (
        ParamSpec(name="w", lr_mult=0, share_mode="PERMISSIVE"),
        ParamSpec(),
        ParamSpec(decay_mult=1),
    )
    assert first.include == (Rule(phase="train", min_level=0, stages=("a",), not_stages=("c",)),)
    assert first.exclude == (Rule(max_level=-1), Rule())
    assert parse_net(format_net(net)) == net


@pytest.mark.parametrize(
    "shapes",
    ["input_dim: [1, 2, 3, 4, 5, 6, 7, 8]", "input_shape { dim: [1, 2, 3, 4] } input_shape { dim: [5, 6, 7, 8] }"],
)
def test_net_level_inputs_become_the_first_layer(shapes):
    net = td.Net.parse(f'layer {{ name: "r" type: "ReLU" bottom: "a" top: "y" }} input: "a" input: "b" {shapes}')
    assert (net.layers[0].name, net.layers[0].type) == ("input", "Input")
    assert (net.shapes["a"], net.shapes["b"]) == ((1, 2, 3, 4), (5, 6, 7, 8))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (NET.replace("num_output", "num_ouput"), ["line 6", '"fc"', "num_ouput", 'Did you mean "num_output"']),
        (NET.replace("bias_term", "ceil_mode"), ["line 6", "ceil_mode", "transpose"]),
        (NET.replace("num_output: 5", ""), ['"fc"', "num_output", "inner_product_param"]),
        (NET.replace("num_output: 5", "num_output: -5"), ["line 6", "-5"]),
        (NET.replace("num_output: 5", "num_output: 5 num_output: 6"), ["line 6", "num_output", "twice"]),
        (NET.replace('top: "y"', "phase: DEPLOY"), ["line 5", "DEPLOY", "TRAIN, TEST"]),
        (NET.replace("} } }", "} }"), ["line 4", '"x"', 'closing "}"']),
        (NET[:-2], ["line 6", '"}"']),
        (NET.replace('type: "InnerProduct"', ""), ['"fc"', "no type"]),
        (NET.replace("InnerProduct", "innerproduct"), ['"fc"', 'Did you mean "InnerProduct"']),
        (NET.replace('top: "y"', 'top: "y" blobs { data: 1 }'), ['"fc"', "blobs", "caffemodel"]),
        ('input: "a" input_dim: [1, 2, 3]', ["need 4 input_dim", "has 3"]),
        ('input: ["a", "b"] input_shape { dim: 1 }', ["need 2 input_shape", "has 1"]),
        (NET.replace("dim: 4 dim: 4", "dim: 4,4"), ["line 3", "decimal comma", "write a list"]),
        (NET.replace('top: "y"', 'top: "y" loss_weight: 0,5'), ["line 5", "decimal comma"]),
        ('net: "train.prototxt" base_lr: 0.1', ["solver"]),
        ("# Only a comment.", ["empty"]),
        ("", ["empty"]),
        ("<!DOCTYPE html><html></html>", ["HTML"]),
        ("\n\x05small\x12\x02\x08\x01", ["binary", "swapped"]),
    ],
)
def test_errors_say_where_and_what(tmp_path, text, words):
    with pytest.raises(td.Error) as caught:
        load(tmp_path, text.encode())
    assert [word for word in ["my net é.prototxt", *words] if word not in str(caught.value)] == []


def test_one_error_lists_all_unknown_types_and_blocks():
    with pytest.raises(td.Error) as caught:
        td.Net.parse("""
            layer { name: "a" type: "Warp" warp_param { order: [0, 2] mode: FAST inner { size: -1.5 } } }
            # ghost_param { }
            layer { name: "quoted_param {" type: "ReLU" glow_param: { } }
            layer { name: "c" type: "Twist" }
        """)
    message = str(caught.value)
    for word in ('"Warp"', '"Twist"', '"warp_param", on line 2', '"glow_param", on line 4', "register_layer"):
        assert word in message
    assert "ghost_param" not in message
    assert 'block "quoted_param' not in message


def test_only_misspellings_get_a_suggestion():
    with pytest.raises(td.Error, match='(?s)Did you mean "Convolution".*Did you mean "pooling_param"'):
        td.Net.parse('layer { type: "Convoluton" poolnig_param { } }')
    with pytest.raises(td.Error) as caught:
        td.Net.parse('layer { type: "QuantReLU" permuted_param { } }')
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    "layer",
    [
        'type: "Convolution3D"',
        'type: "ImageSegData"',
        'type: "Data" data_param { stale: 1 } hdf5_data_param { cache: true }',
    ],
)
def test_a_forks_name_is_no_misspelling(layer):
    with pytest.raises(td.Error, match="does not know") as caught:
        td.Net.parse(f"layer {{ {layer} }}")
    assert "Did you mean" not in str(caught.value)


def test_one_error_lists_all_unknown_fields_and_values():
    with pytest.raises(td.Error) as caught:
        td.Net.parse("""tint: [1, 2]
            layer { name: "a" type: "ReLU" relu_param { wobble: "}" negative_slope: 1 sway { deep: 1 } } }
            layer { name: "b" type: "Pooling" pooling_param < pool: MEDIAN > top: "b" glow # a comment
                : -1e-3 }
            layer { name: "c" type: "ReLU" relu_param { wobble: 2 } }
            spin: true""")
    lines = [line.partition(".")[0].strip() for line in str(caught.value).splitlines() if line.startswith("  ")]
    assert lines == [
        'NetParameter has no field "tint", on line 1',
        'ReLUParameter has no field "wobble", on line 2, in layer "a" and 1 more',
        'ReLUParameter has no field "sway", on line 2, in layer "a"',
        'pool: MEDIAN in PoolingParameter, on line 3, in layer "b"',
        'LayerParameter has no field "glow", on line 3, in layer "b"',
        'NetParameter has no field "spin", on line 6',
    ]


DATA = 'layer { name: "d" type: "HDF5Data" top: "x" hdf5_data_param { batch_size: 1 source: "%s" } }\n'


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("数据.txt".encode("gbk"), "not UTF-8"),
        ("données.txt".encode("cp1252"), "not UTF-8"),
        (rb"data\train.txt", "Windows path"),
        (rb"C:\Users\list.txt", "Windows path"),
        (rb"data\2017.txt", "Windows path"),
        (b"data\\", "Windows path"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid escape")
def test_a_mangled_path_is_named_in_a_net_and_in_a_solver(tmp_path, source, words):
    with pytest.raises(td.Error, match=words):
        load(tmp_path, DATA.encode() % source)
    (tmp_path / "solver.prototxt").write_bytes(b'snapshot_prefix: "%s"\n' % source)
    with pytest.raises(td.Error, match=words):
        td.Solver.load(tmp_path / "solver.prototxt")


@pytest.mark.parametrize("text", ["a" * 99_999, " ".join(f"f{i}: 1" for i in range(999))], ids=["long", "many"])
def test_a_message_never_holds_the_whole_file(text):
    with pytest.raises(td.Error) as caught:
        td.Net.parse(text)
    assert len(str(caught.value)) < 50_000


def test_names_that_are_not_utf8(tmp_path):
    with pytest.warns(UserWarning, match="not UTF-8"):
        assert load(tmp_path, NET.replace('"fc"', '"fé"').encode("cp1252")).shapes["y"] == (2, 5)
    with pytest.raises(td.Error, match='"fc".*its top.*not UTF-8'):  # two blobs could become one
        load(tmp_path, NET.replace('"y"', '"é"').encode("cp1252"))
    with pytest.raises(td.Error, match="line 5.*not UTF-8"):
        load(tmp_path, NET.replace('"y"', "“y”").encode("cp1252"))


def test_an_option_that_is_dropped_may_be_in_any_encoding(tmp_path):
    text = """input: ["a", "b", "c"]
        input_shape { dim: [1, 4] } input_shape { dim: [1, 2] } input_shape { dim: [1, 2, 4] }
        layer { type: "DetectionOutput" bottom: ["a", "b", "c"] top: "y"
                detection_output_param { num_classes: 2 save_output_param { output_directory: "结果" } } }"""
    assert load(tmp_path, text.encode("gbk")).to_prototxt() == td.Net.parse(text).to_prototxt()


def test_an_unknown_field_does_not_hide_unknown_types():
    with pytest.raises(td.Error, match="(?s)Twist.*wobble"):
        td.Net.parse('layer { type: "ReLU" relu_param { wobble: 1 } } layer { type: "Twist" }')


def test_every_truncation_loads_or_is_refused():
    for end in range(len(NET)):
        try:
            td.Net.parse(NET[:end])
        except td.Error as error:
            assert "prototxt" in str(error) or "layer" in str(error)


def test_a_mangled_path_in_another_phase_only_warns():
    text = r"""
        layer { name: "rows" type: "HDF5Data" top: "x" include { phase: TRAIN }
                hdf5_data_param { source: "C:\train\new.txt" batch_size: 1 } }
        layer { name: "fed" type: "Input" top: "x" include { phase: TEST } input_param { shape { dim: 2 } } }"""
    with pytest.warns(UserWarning, match='"rows".*Windows path'):
        assert td.Net.parse(text, phase="test").inputs == ["x"]
