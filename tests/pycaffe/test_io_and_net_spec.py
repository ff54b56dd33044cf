import io
import pickle

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import torchdag as td
import torchdag.caffe as caffe
from torchdag.caffe import layers as L
from torchdag.caffe import params as P
from torchdag.caffe.proto import caffe_pb2


def transformer(channels=3):
    return caffe.io.Transformer({"data": (1, channels, 4, 5)})


def test_messages_have_their_enums_and_pickle():
    assert (caffe_pb2.TRAIN, caffe_pb2.TEST, caffe_pb2.Phase.Name(1)) == (caffe.TRAIN, caffe.TEST, "TEST")
    solver = text_format.Parse("solver_mode: CPU", caffe_pb2.SolverParameter())
    assert solver.solver_mode == caffe_pb2.SolverParameter.CPU
    assert pickle.loads(pickle.dumps(solver)) == solver


def test_blobs_in_every_form():
    array = np.arange(6.0).reshape(1, 1, 2, 3)
    legacy = caffe_pb2.BlobProto(num=1, channels=1, height=2, width=3, double_data=range(6))
    assert np.array_equal(caffe.io.blobproto_to_array(legacy), array)
    assert np.array_equal(caffe.io.blobproto_to_array(caffe.io.array_to_blobproto(array, -array), True), -array)
    serialized = caffe.io.arraylist_to_blobprotovector_str([array.T, np.array(2.0)])
    assert [each.tolist() for each in caffe.io.blobprotovector_str_to_arraylist(serialized)] == [array.T.tolist(), 2]


def test_an_image_from_an_open_file():
    pixels, file = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    np.testing.assert_allclose(caffe.io.load_image(io.BytesIO(file.getvalue())), pixels / 255, rtol=1e-6)


@pytest.mark.parametrize("channels", [1, 3])
def test_deprocess_undoes_preprocess_which_leaves_its_argument(channels):
    steps, image = transformer(channels), np.random.rand(4, 5, channels).astype(np.float32)
    steps.set_transpose("data", (2, 0, 1))
    steps.set_raw_scale("data", 255)
    steps.set_mean("data", np.full((channels, 9, 9), 100.0))
    row = steps.preprocess("data", image)
    np.testing.assert_allclose(row, image.transpose(2, 0, 1) * 255 - 100, atol=1e-4)
    np.testing.assert_allclose(steps.deprocess("data", row[None]), image.squeeze(), atol=1e-6)


def test_a_deep_spec_and_options_of_every_kind():
    top = L.Input(shape={"dim": (1, 2)})
    for _ in range(2000):
        top = L.ReLU(top)
    *_, relu, pool = L.Pooling(top, pool="AVE", engine=P.Pooling.CAFFE, name="own", phase=caffe.TEST).to_proto().layer
    assert (relu.name, relu.bottom) == ("ReLU2000", ["ReLU1999"])
    wanted = 'name: "own" type: "Pooling" bottom: "ReLU2000" top: "Pooling1" phase: TEST'
    assert pool == text_format.Parse(wanted + " pooling_param { pool: AVE engine: CAFFE }", caffe_pb2.LayerParameter())


def spec(top):
    n = caffe.NetSpec()
    n.own = top
    return n


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: spec(L.InnerProduct(num_ouput=3)).to_proto(), r'"own" \(InnerProduct\).*Did you mean "num_output"'),
        (lambda: L.Convolution(weight_filler={"typ": "xavier"}).to_proto(), 'Did you mean "type"'),
        (lambda: L.Convolution(num_output="3").to_proto(), "num_output='3'"),
        (lambda: L.ReLU("data"), "tops of other layers"),
        (lambda: spec(L.Slice(ntop=2)).to_proto(), "its own name"),
        (lambda: spec(L.ReLU()).onw, 'Did you mean "own"'),
        (lambda: P.Poling, 'Did you mean "Pooling"'),
        (lambda: transformer().set_raw_scale("image", 2), r"made for \['data'\]"),
        (lambda: transformer().set_mean("data", np.ones(4)), r"\(3,\) or \(3, 4, 5\), not \(4,\)"),
        (lambda: transformer().set_channel_swap("data", (1, 0)), "3 channel"),
        (lambda: transformer().set_transpose("data", (1, 0)), "3 axes"),
        (lambda: transformer().preprocess("data", np.ones((7, 7))), "last axis of size 1"),
        (lambda: caffe.io.resize_image(np.ones((2, 2, 3)), (3, 3), 3), "0 or 1, not 3"),
        (lambda: caffe.io.oversample([np.ones((2, 2, 3))], (3, 3)), "does not fit"),
        (lambda: caffe.io.load_image("absent.png"), "absent.png"),
        (lambda: caffe.io.array_to_datum(np.ones((2, 2))), r"\(2, 2\)"),
        (lambda: caffe.io.datum_to_array(caffe_pb2.Datum(encoded=True)), "load_image"),
        (lambda: caffe.io.blobproto_to_array(caffe_pb2.BlobProto(data=[1, 2])), "holds 2 values"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(td.Error, match=message):
        call()
