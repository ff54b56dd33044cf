import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import graphviz
import pytest
from nets import residual_net
from PIL import Image

import torchdag as td
from torchdag.cli import main
from torchdag.layers import LSTM, Add, EuclideanLoss, InnerProduct, Reduction, TanH

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")
SVG = "{http://www.w3.org/2000/svg}"
STAGED = """name: "staged" input: "x" input_shape { dim: 2 dim: 3 }
    layer { name: "always" type: "TanH" bottom: "x" top: "x" }
    layer { name: "noise" type: "Dropout" bottom: "x" top: "x" include { phase: TRAIN stage: "on" min_level: 2 } }"""


class Picture:
    """What the SVG shows. Each node is the tuple of its lines, with an x in shapes."""

    def __init__(self, svg):
        self.root = ElementTree.fromstring(svg)
        groups = {kind: self.root.findall(f".//{SVG}g[@class='{kind}']") for kind in ("node", "edge", "cluster")}
        nodes = {group.findtext(f"{SVG}title"): self.lines(group) for group in groups["node"]}
        self.nodes, self.frames = list(nodes.values()), [self.lines(group) for group in groups["cluster"]]
        self.blue = [self.lines(it)[0] for it in groups["node"] if it.find("*[@fill='#b9d7f5']") is not None]
        self.edges = [
            (*(nodes[end][0] for end in group.findtext(f"{SVG}title").split("->")), *map(str.strip, self.lines(group)))
            for group in groups["edge"]
        ]

    @staticmethod
    def lines(group):
        return tuple(text.text.replace("\N{MULTIPLICATION SIGN}", "x") for text in group.findall(f"{SVG}text"))


def picture_of(net):
    return Picture(td.draw(net).pipe("svg"))


@needs_dot
def test_it_shows_layers_shapes_and_splits():
    picture = picture_of(residual_net())
    assert {("x", "6x5"), ("fc1", "InnerProduct", "24 parameters"), ("loss", "scalar", "loss weight 1")} < {
        *picture.nodes
    }
    assert sorted(picture.edges) == [
        ("Split", "fc2"),
        ("Split", "sum"),
        ("fc1", "h", "6x4"),
        ("fc2", "sum", "6x4"),
        ("h", "Split", "6x4"),
        ("head", "loss", "6x3"),
        ("label", "loss"),
        ("loss", "loss"),
        ("sum", "head", "6x4"),
        ("x", "fc1"),
    ]


@needs_dot
@pytest.mark.parametrize(
    "forced, blue", [(False, ["Split", "learns", "total"]), (True, ["Split", "aside", "fixed", "learns", "total"])]
)
def test_blue_layers_run_backward(forced, blue):
    b = td.Builder()
    x = b.add(
        InnerProduct(num_output=2), b.add(TanH(), b.input("x", (2, 3)), name="fixed"), name="learns", loss_weight=2
    )
    b.add(Reduction(), x, name="total", loss_weight=0.5)
    b.add(TanH(), x, name="aside")
    picture = picture_of(b.build(force_backward=forced))
    assert sorted(picture.blue) == blue
    assert picture.nodes.count(("learns", "2x2", "loss weight 2")) == 1 and ("aside", "2x2") in picture.nodes


@needs_dot
def test_it_shows_the_step_of_a_loop():
    b = td.Builder("cell")
    x = b.add(TanH(), b.input("x", (2, 3)), name="squash")
    h = b.add(Add(), b.add(InnerProduct(num_output=4), x, name="fc"), b.input("h_prev", (2, 4)), name="add", top="h")
    b.add(EuclideanLoss(), h, b.input("target", (2, 4)), name="miss")
    picture = picture_of(td.unroll(b.build(), {"h_prev": "h"}, ["h"], static=["target"], reverse=True))
    assert picture.frames == [("cell/unroll (Unroll, last frame first)",)]
    assert {("x", "2x3", "each frame"), ("h_prev", "2x4", "state"), ("target", "2x4", "static")} < {*picture.nodes}
    assert {("h_prev", "add", "next frame"), ("add", "h"), ("add", "miss", "h", "2x4")} < {*picture.edges}
    assert sorted(picture.blue) == ["add", "fc", "miss"]


@needs_dot
def test_loops_may_nest():
    b = td.Builder("outer")
    b.add(LSTM(num_output=2), b.input("x", (3, 2, 4)), b.input("cont", (3, 2)), name="lstm")
    picture = picture_of(td.unroll(b.build()))
    assert sorted(picture.frames) == [("lstm (LSTM)",), ("outer/unroll (Unroll)",)]
    assert ("lstm/unit", "LSTMUnit") in picture.nodes


@needs_dot
@pytest.mark.parametrize(
    "name",
    [
        *('say "hi"', 'a\\"]; b [label="c', "end\\", r"\N\G\n\l", "a:b:n", "<b>bold</b>", "<script>", "{a|b}"),
        *("a&b", "&amp;&#65;&lt;", "a->b", "node", "é漢\N{GRINNING FACE}", "one\ntwo\r\x00\x1b"),
    ],
)
def test_names_stay_text(name):
    b = td.Builder(name)
    b.add(TanH(), b.add(TanH(), b.input(name, (2,)), name=f"{name}1", top=f"{name}2"), name=f"{name}3")
    picture = picture_of(td.unroll(b.build()))
    name = name.replace("\n", r"\n").replace("\r", r"\r").replace("\x00", r"\x00").replace("\x1b", r"\x1b")
    assert sorted(lines[0] for lines in picture.nodes) == [name, name, f"{name}1", f"{name}3", f"{name}3"]
    assert (f"{name}1", f"{name}3", f"{name}2", "2") in picture.edges
    assert picture.frames == [(f"{name}/unroll (Unroll)",)]
    assert Picture.lines(picture.root[0])[0] == f"{name}, train phase"


@needs_dot
def test_a_notebook_gets_the_picture_and_the_table():
    net = residual_net()
    bundle = net._repr_mimebundle_(include=None, exclude=None)
    assert bundle["text/plain"] == str(net) and ("h", "TanH") in Picture(bundle["image/svg+xml"]).nodes


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(STAGED)

    def run(*arguments, status=0):
        assert main(["draw", "net.prototxt", *arguments]) == status
        return capsys.readouterr().err

    return run


@needs_dot
def test_the_suffix_picks_the_format(command):
    command("réseau 1.PNG")
    command("wide.png", "-rankdir", "lr")
    command("net.svg", "-phase", "TRAIN", "-stage", "on", "-level", "2")
    with Image.open("réseau 1.PNG") as tall, Image.open("wide.png") as wide:
        assert tall.format == "PNG" and tall.width < tall.height and wide.width > wide.height
    assert ("noise", "Dropout") in Picture(Path("net.svg").read_bytes()).nodes


def test_without_dot_there_are_dot_files_and_text(command, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    Path("net.png").write_text("earlier")
    assert "apt install graphviz" in command("net.png", status=1)
    command("net.dot")
    net = td.Net.parse(STAGED)
    assert isinstance(td.draw(net), graphviz.Digraph)
    assert Path("net.dot").read_text("utf-8") == td.draw(net).source and "noise" not in td.draw(net).source
    assert Path("net.png").read_text() == "earlier"
    assert net._repr_mimebundle_() == {"text/plain": str(net)}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_failure_of_dot_is_passed_on(command, monkeypatch, tmp_path):
    Path("dot").write_text("#!/bin/sh\necho no such plugin >&2; exit 1\n")
    Path("dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "as pdf: no such plugin" in command("net.pdf", status=1)


def test_without_the_package_there_is_text(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert "torchdag[draw]" in command("net.dot", status=1)
    assert list(residual_net()._repr_mimebundle_()) == ["text/plain"]


def test_the_package_is_imported_only_when_used():
    subprocess.run([sys.executable, "-c", "import sys, torchdag.cli; assert 'graphviz' not in sys.modules"], check=True)


def test_mistakes(command):
    assert "End the name in .svg" in command("net.prototxt", status=1)
    assert Path("net.prototxt").read_text() == STAGED
    assert "cannot be written" in command("missing/net.dot", status=1)
    with pytest.raises(td.Error, match="TB, LR, BT, RL, not 'up'"):
        td.draw(residual_net(), rankdir="up")
    with pytest.raises(td.Error, match="Net.load"):
        td.draw("net.prototxt")
