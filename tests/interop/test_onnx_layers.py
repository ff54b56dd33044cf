"""Each exported layer in onnxruntime, against Caffe's recorded values and against `predict`."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from conformance.test_conformance import RECORDED, assert_matches, case_name, section
from layer_cases import CASES, Case

import torchdag as td
from torchdag.layers import LRN, Clip, DetectionOutput, NonMaximumSuppression, Pooling, PriorBox, Reshape

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings("ignore:The ONNX model does not take inputs of every size")


class Exported:
    """A net's model, checked and loaded into onnxruntime."""

    def __init__(self, net, scope, folder, outputs=None, **options):
        self.net, self.scope, self.outputs, self.path = net, scope, outputs, folder / "net.onnx"
        td.export_onnx(net, scope, self.path, outputs, **options)
        onnx.checker.check_model(str(self.path), full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(self.path, settings)
        self.inputs = {port.name: port.shape for port in self.session.get_inputs()}
        self.shapes = {port.name: port.shape for port in self.session.get_outputs()}

    def __call__(self, feeds):
        taken = {*self.inputs, *(port.name for port in self.session.get_overridable_initializers())}
        arrays = {name: value.float().numpy() for name, value in feeds.items() if name in taken}
        return dict(zip(self.shapes, map(torch.from_numpy, self.session.run(None, arrays)), strict=True))

    def assert_predicts(self, feeds):
        wanted = self.net.predict(self.scope.child(), feeds, self.outputs)
        got = self(feeds)
        assert len(got) == len(wanted)
        assert_matches(got, {name: top.float().cpu() for name, top in zip(got, wanted.values(), strict=True)})
        return got

    def repeated(self, feeds, times):
        """The feeds, larger on each axis that the model leaves open."""
        return {
            name: feeds[name].repeat([times if isinstance(dim, str) else 1 for dim in shape]) if shape else feeds[name]
            for name, shape in self.inputs.items()
        }


def filled(net, **options):
    """A scope with random parameters. Statistics are positive, as a variance must be."""
    scope, generator = td.Scope(**options), torch.Generator().manual_seed(0)
    net.init(scope)
    statistics = {layer.name for layer in net.layers if layer.type in ("BatchNorm", "BN")}
    for layer, blobs in net.params(scope).items():
        for blob in blobs:
            values = torch.randn(blob.shape, generator=generator) / 2
            blob.data = values.abs() + 0.5 if layer in statistics else values
    return scope


REFUSED_TYPES = {"Accuracy", "Filter", "Im2col", "Silence"}
REFUSED_CASES = {
    "batch_norm_batch_statistics_in_test",
    "convolution_0d",
    "convolution_4d",
    "deconvolution_4d",
    "pooling_stochastic",
    "pooling_stochastic_test",
    "spp_stochastic",
}
FIXED_BATCH = {
    "convolution_no_batch",
    "inner_product_no_batch",
    "layer_norm_no_batch",
    "lstm_unit",
    "parameter",
    "reshape_to_scalar",
    "scale_all_axes",
    "scale_two_bottoms",
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_predicts_or_is_refused(name, tmp_path):
    case = CASES[name]
    net = case.net().with_state(phase="test")
    if name in REFUSED_CASES or case.layer.is_loss or case.layer.type in REFUSED_TYPES:
        with pytest.raises(td.Error, match=rf'Layer "layer" \({case.layer.type}\)' if case.tops else "no output"):
            td.export_onnx(net, filled(net), tmp_path / "net.onnx")
        assert not list(tmp_path.iterdir())
        return
    model = Exported(net, filled(net), tmp_path)
    feeds = dict(zip(case.inputs, case.draw_bottoms(torch.Generator().manual_seed(1)), strict=True))
    model.assert_predicts(feeds)
    model.assert_predicts(model.repeated(feeds, 3))
    assert any(isinstance(dim, str) for shape in model.inputs.values() for dim in shape) != (name in FIXED_BATCH)


def exportable(net, name):
    """The blobs that no refused layer comes before."""
    lost = set()
    for layer in net.layers:
        refused = layer.type in REFUSED_TYPES or layer.type.endswith("Loss") or name in REFUSED_CASES
        if refused or lost.intersection(layer.bottoms):
            lost.update(layer.tops)
    return [blob for blob in net.shapes if blob not in lost and blob not in net.inputs]


@pytest.mark.parametrize("path", RECORDED, ids=case_name)
def test_a_conformance_case_gives_caffes_values(path, tmp_path):
    arrays, recorded = np.load(path.with_suffix(".npz")), td.Net.load(path)
    types = {layer.type for layer in recorded.layers}
    net = recorded.with_state(phase="test") if types & {"BatchNorm", "Dropout"} else recorded
    scope = filled(net)
    for layer, params in net.params(scope).items():
        for index, param in enumerate(params):
            param.data = arrays.get(f"param/{layer}/{index}", param.data)
    blobs = exportable(net, case_name(path))
    if not set(net.outputs) <= {*blobs, *net.inputs}:
        with pytest.raises(td.Error, match="cannot be exported"):
            td.export_onnx(net, scope, tmp_path / "net.onnx")
    if not blobs:
        return
    remembers = types & {"LSTM", "RNN"} and "expose_hidden" not in path.stem
    with pytest.warns(UserWarning, match="start as zeros") if remembers else nullcontext():
        model = Exported(net, scope, tmp_path, blobs)
    feeds = section(arrays, "input")
    got = model.assert_predicts(feeds)
    model.assert_predicts(feeds | model.repeated(feeds, 2))
    if not section(arrays, "param_after") or net.phase == recorded.phase:
        wanted = {name: top for name, top in section(arrays, "output").items() if name in got}
        assert_matches({name: got[name] for name in wanted}, wanted)


@pytest.mark.parametrize("pool", ["MAX", "AVE"])
@pytest.mark.parametrize("round_mode", ["CEIL", "FLOOR"])
def test_pooling_follows_caffes_rules_for_every_window(pool, round_mode, tmp_path):
    b = td.Builder("windows")
    x = b.input("x", (1, 2, 6, 7))
    for kernel, stride, pad_h, pad_w in itertools.product(range(1, 6), range(1, 5), range(5), range(2)):
        if max(pad_h, pad_w) < kernel:
            window = {"kernel_size": kernel, "stride": stride, "pad_h": pad_h, "pad_w": pad_w}
            b.add(Pooling(pool=pool, round_mode=round_mode, **window), x)
    net, feeds = b.build(), {"x": torch.randn(3, 2, 6, 7, generator=torch.Generator().manual_seed(0)) - 2}
    torch.testing.assert_close(Exported(net, td.Scope(), tmp_path)(feeds), net.predict(td.Scope(), feeds))


def test_a_bound_beyond_float32_is_no_bound(tmp_path):
    net = Case(Clip(min=-1e300, max=0.5), (2, 3)).net()
    Exported(net, td.Scope(), tmp_path).assert_predicts({"bottom0": torch.randn(4, 3) * 1e30})


def detector(after=None, **options):
    b = td.Builder("detector")
    image = b.input("image", (1, 1, 4, 5))
    priors = b.add(PriorBox(min_size=2, aspect_ratio=2, variance=(0.1, 0.2, 0.3, 0.4)), image, image)
    layer = DetectionOutput(num_classes=4, **options)
    offsets, scores = b.input("offsets", (1, 240 * layer.boxes_per_prior)), b.input("scores", (1, 240))
    rows = b.add(layer, offsets, scores, priors, name="detect")
    if after:
        b.add(after, rows, name="after")
    return b.build()


def detector_feeds(net, images):
    """Many scores are equal, and some boxes turn inside out."""
    generator = torch.Generator().manual_seed(images)
    return {
        "image": torch.zeros(images, 1, 4, 5),
        "offsets": torch.randn(images, net.shapes["offsets"][1], generator=generator),
        "scores": torch.randint(-5, 20, (images, 240), generator=generator) / 20,
    }


@pytest.mark.parametrize("code_type", ["CORNER", "CENTER_SIZE", "CORNER_SIZE"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keep_top_k": 9, "confidence_threshold": 0.5, "nms_param": NonMaximumSuppression(top_k=11)},
        {"share_location": False, "background_label_id": 2, "keep_top_k": 500, "clip": True},
        {"variance_encoded_in_target": True, "background_label_id": -1, "confidence_threshold": 0},
        {"nms_param": NonMaximumSuppression(nms_threshold=0, top_k=900, eta=0.5)},
        {"nms_param": NonMaximumSuppression(nms_threshold=2), "confidence_threshold": 0.9},
    ],
)
def test_detections_are_the_same_rows_in_the_same_order(options, code_type, tmp_path):
    net = detector(code_type=code_type, **options)
    model = Exported(net, td.Scope(), tmp_path)
    assert model.shapes["detect"][3] == 7 and not isinstance(model.shapes["detect"][2], int)
    for images in (1, 4):
        feeds = detector_feeds(net, images)
        feeds["scores"][1:2] = -torch.inf
        feeds["scores"][2:3, ::3] = torch.nan
        rows = model.assert_predicts(feeds)["detect"][0, 0]
        assert set(rows[:, 0].tolist()) == set(range(images)) - {1}
    feeds["scores"][:] = -torch.inf
    assert model.assert_predicts(feeds)["detect"].shape == (1, 1, 0, 7)


def test_opencv_keeps_empty_boxes_too(tmp_path):
    cv2, net = pytest.importorskip("cv2", minversion="5"), detector(confidence_threshold=0.5, keep_top_k=20, clip=True)
    td.export_onnx(net, td.Scope(), tmp_path / "net.onnx")
    peer, feeds = cv2.dnn.readNetFromONNX(str(tmp_path / "net.onnx")), detector_feeds(net, 3)
    for name, value in feeds.items():
        peer.setInput(value.numpy(), name)
    assert_matches({"detect": torch.from_numpy(peer.forward())}, net.predict(td.Scope(), feeds))


def test_a_layer_may_read_the_detections_unless_it_needs_their_number(tmp_path):
    net = detector(Reshape(shape=(-1, 7)), confidence_threshold=0.8)
    Exported(net, td.Scope(), tmp_path).assert_predicts(detector_feeds(net, 2))
    with pytest.raises(td.Error, match=r'Layer "after" \(Pooling\): it needs a fixed number of detections'):
        td.export_onnx(detector(Pooling(kernel_size=2)), td.Scope(), tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (detector(normalized_bbox=False), "normalized_bbox"),
        (detector(nms_param=NonMaximumSuppression(nms_threshold=0.7, eta=0.9)), "eta of 0.9"),
        (detector(keep_top_k=0), "can detect nothing"),
        (Case(LRN(beta=-1), (1, 2, 3, 4)).net(), "beta above 0"),
    ],
)
def test_an_option_that_onnx_lacks_is_refused(net, words, tmp_path):
    with pytest.raises(td.Error, match=f'Layer "(detect|layer)".*{words}'):
        td.export_onnx(net, td.Scope(), tmp_path / "net.onnx")
