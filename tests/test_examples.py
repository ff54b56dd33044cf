import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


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


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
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
