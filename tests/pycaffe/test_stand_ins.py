"""Faster R-CNN's Python layer, which is served without its module."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from single_layers import OneLayer, draw

import torchdag as td
import torchdag.caffe as caffe
from torchdag.layers import Proposal

MODULE = """
import caffe

class ProposalLayer(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(len(self.param_str_), 5)
"""


def prototxt(param_str="'feat_stride': 16", anchors=9, bottoms='bottom: "x0" bottom: "x1" bottom: "x2"'):
    return f"""
        input: "x0" input_shape {{ dim: [1, {2 * anchors}, 16, 16] }}
        input: "x1" input_shape {{ dim: [1, {4 * anchors}, 16, 16] }}
        input: "x2" input_shape {{ dim: [1, 3] }}
        layer {{ name: "proposal" type: "Python" {bottoms} top: "y0"
                 python_param {{ module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "{param_str}" }} }}"""


@pytest.fixture(autouse=True)
def files(fresh_process):
    Path("net.prototxt").write_text(prototxt())
    Path("solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 1'
    )
    yield
    for name in ("rpn", "rpn.proposal_layer"):
        sys.modules.pop(name, None)


def add_module(monkeypatch, code=MODULE):
    Path("rpn").mkdir()
    Path("rpn/__init__.py").touch()
    Path("rpn/proposal_layer.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.parametrize(
    ("param_str", "stride", "scales"),
    [
        ("'feat_stride': 16", 16, (8, 16, 32)),
        ("{'feat_stride': 4, 'scales': [2, 4.5]}", 4, (2, 4.5)),
        (r"'feat_stride': 16 \n'scales': !!python/tuple [4, 8, 16, 32]", 16, (4, 8, 16, 32)),
        (r"feat_stride: 8\nscales: [2]\n", 8, (2,)),
    ],
)
def test_it_gives_the_regions_of_a_proposal_layer(param_str, stride, scales):
    anchors = 3 * len(scales)
    bottoms = *draw((1, 2 * anchors, 16, 16), (1, 4 * anchors, 16, 16)), torch.tensor([[250, 250, 1.0]])
    native = OneLayer(Proposal(feat_stride=stride, ratio=(0.5, 1, 2), scale=scales), *bottoms)
    net, scope = td.Net.parse(prototxt(param_str, anchors)), td.Scope()
    net.init(scope)
    assert torch.equal(net.predict(scope, native.feeds)["y0"], native.forward())


def test_without_consent_nothing_is_imported_and_the_file_is_kept(monkeypatch):
    add_module(monkeypatch)
    net, solver = td.Net.load("net.prototxt"), caffe.get_solver("solver.prototxt")
    assert pickle.loads(pickle.dumps(net)).shapes["y0"] == (300, 5)
    assert net.with_state(phase="train").shapes["y0"] == (2000, 5)
    assert caffe.Net("net.prototxt", caffe.TEST).blobs["y0"].shape == (300, 5)
    assert [it.blobs["y0"].num for it in (solver.net, *solver.test_nets)] == [2000, 300]
    assert "rpn" not in sys.modules
    assert 'module: "rpn.proposal_layer"' in net.to_prototxt()


def test_with_consent_the_module_is_used_if_it_is_there(monkeypatch):
    assert td.Net.load("net.prototxt", allow_python=True).shapes["y0"] == (300, 5)
    add_module(monkeypatch)
    own = len("'feat_stride': 16"), 5
    assert td.Net.load("net.prototxt", allow_python=True).shapes["y0"] == own
    assert caffe.Net("net.prototxt", caffe.TEST).blobs["y0"].shape == own  # by now it is imported


def test_a_broken_module_is_not_passed_over(monkeypatch):
    add_module(monkeypatch, "import a_missing_cython_part")
    with pytest.raises(td.Error, match='"proposal".*a_missing_cython_part'):
        td.Net.load("net.prototxt", allow_python=True)


@pytest.mark.parametrize("param_str", ["", "16", "'feat_stride': sixteen", "{'feat_stride': 16, 'ratios': [1, 2, 3]}"])
def test_other_settings_are_refused(param_str):
    with pytest.raises(td.Error, match='"proposal".*param_str must give feat_stride.*Proposal layer'):
        td.Net.parse(prototxt(param_str))


def test_its_bottoms_are_counted():
    with pytest.raises(td.Error, match='"proposal".*3'):
        td.Net.parse(prototxt(bottoms='bottom: "x0"'))
