import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import torchdag as td

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def last_number(lines, pattern):
    return float(re.fullmatch(pattern, lines[-1])[1])


def test_digits(run_example, device):
    assert last_number(run_example("train_digits.py", "--device", device), r"test accuracy: (\d\.\d{4})") >= 0.97


def test_digits_reads_idx_files_and_names_a_cut_one(run_example, tmp_path):
    labels = np.arange(200, dtype=np.uint8) % 2
    images = np.random.default_rng(0).integers(0, 100, (200, 6, 6), dtype=np.uint8) + labels[:, None, None] * 100
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        (tmp_path / f"train-{name}-ubyte").write_bytes(content)
        (tmp_path / f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    assert last_number(run_example("train_digits.py", "--data", tmp_path, "--epochs", 10), r".*: (.*)") > 0.95
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(content[:-1])
    with pytest.raises(SystemExit, match="train-labels-idx1-ubyte is not a whole IDX file"):
        run_example("train_digits.py", "--data", tmp_path)


def test_custom_layer(run_example):
    assert last_number(run_example("custom_layer.py"), r"loss: .* -> (.*)") < 0.01


def test_char_rnn_learns_what_takes_memory(run_example, tmp_path, device):
    """One character in four is a coin toss, which the next but one repeats: 0.25 bits with memory, 0.5 without."""
    text = "".join(np.random.default_rng(0).choice(["a-A ", "b-B "], 5000))
    (tmp_path / "text").write_text(text)
    lines = run_example("char_rnn.py", tmp_path / "text", "--hidden", 32, "--device", device)
    assert 0.24 < last_number(lines, r"held-out bits per character: (.*)") < 0.35
    words = lines[0].split()[5:-1]
    assert words.count("a-A") + words.count("b-B") > 0.9 * len(words) > 80  # half of them, without memory


def test_char_rnn_holds_out_no_repeated_paragraph(tmp_path):
    read_text = runpy.run_path(str(ROOT / "examples" / "char_rnn.py"))["read_text"]
    (tmp_path / "text").write_text("one two\n\nthree\n \n  one\n  two\n\nthree")
    assert read_text(tmp_path / "text").split() == ["one", "two", "three"]
    paragraphs = read_text(None).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_char_rnn_refuses_a_missing_or_short_text(run_example, tmp_path):
    with pytest.raises(SystemExit, match="text cannot be read"):
        run_example("char_rnn.py", tmp_path / "text")
    (tmp_path / "text").write_text("again\n\n" * 1000)
    with pytest.raises(SystemExit, match="needs 640 characters"):
        run_example("char_rnn.py", tmp_path / "text")


def test_step_scopes(run_example, device):
    assert last_number(run_example("step_scopes.py", "--device", device), r".*exact sums of 60 bits: (.*)") >= 0.99


def test_seq2seq(run_example, device):
    lines = run_example("seq2seq.py", "--longest", 5, "--iterations", 150, "--device", device)
    assert last_number(lines, r"unseen strings reversed exactly: (.*)") >= 0.95


def test_workspaces(run_example, device):
    report = dict(line.split(": ") for line in run_example("workspaces.py", "--device", device))
    learned = {"float32 scope": "signs", "float64 scope": "disc", "bfloat16 copy": "signs", "frozen copy": "disc"}
    for name, task in learned.items():
        scores = dict(part.split() for part in report[name].split(", "))
        assert [each for each, score in scores.items() if float(score) > 0.85] == [task], name
    assert (report["frozen copy changed"], report["free copy changed"]) == ("head", "trunk, head")
    assert report["4 threads answered as one does"] == "200 of 200 requests"


def test_fine_tune(run_example, device):
    lines = run_example("fine_tune.py", "--device", device)
    assert lines[:2] == ["starting afresh: high_scores", "changed: conv2 high_scores"]
    assert last_number(lines, r"test accuracy: (.*)") > 0.95


def test_classify_names_classes_or_boxes(run_example, tmp_path):
    paths = [tmp_path / name for name in ("net.prototxt", "net.caffemodel", "red.png")]
    Image.new("RGB", (40, 20), (255, 0, 0)).save(paths[2])
    (tmp_path / "labels").write_text("blue\ngreen\nred\n")
    text = """input: "data" input_dim: [1, 3, 2, 2]
        layer { type: "Pooling" bottom: "data" top: "colour" pooling_param { global_pooling: true } }"""
    boxes = """
        layer { type: "PriorBox" bottom: "colour" bottom: "data" top: "priors" prior_box_param { min_size: 1 } }
        layer { type: "DummyData" top: "shifts" dummy_data_param { shape { dim: [1, 4] } } }
        layer { type: "Flatten" bottom: "colour" top: "scores" }
        layer { type: "DetectionOutput" bottom: ["shifts", "scores", "priors"] top: "found"
                detection_output_param { num_classes: 3 } }"""
    for extra, first in ("", "1.0000 red"), (boxes, "1.0000 red from (10, 5) to (30, 15)"):
        paths[0].write_text(text + extra)
        td.Net.load(paths[0]).save_weights(td.Scope(), paths[1])
        assert run_example("classify.py", *paths, "--scale", 1 / 255, "--labels", tmp_path / "labels")[0] == first


def test_every_example_is_run_by_a_test_or_imported_by_another():
    texts = [path.read_text("utf-8") for folder in ("tests", "examples") for path in (ROOT / folder).rglob("*.py")]
    for example in ROOT.glob("examples/*.py"):
        assert any(f'"{example.name}' in text or f"from {example.stem} import" in text for text in texts), example


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    """A page's blocks build on each other. Its links must lead somewhere, too."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec(
        compile("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)), str(page), "exec"),
        {"__name__": __name__},
    )
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
