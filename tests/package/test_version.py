"""The version comes from the source, so a checkout that is not installed knows it too."""

from importlib import metadata

import onnx
import pytest

import torchdag as td
from torchdag.cli import main


@pytest.fixture(autouse=True)
def not_installed(monkeypatch):
    find = metadata.Distribution.from_name

    def find_others(name):
        if name == "torchdag":
            raise metadata.PackageNotFoundError(name)
        return find(name)

    monkeypatch.setattr(metadata.Distribution, "from_name", find_others)
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("torchdag")


@pytest.mark.parametrize("flag", ["-version", "--version"])
def test_the_command_shows_it(flag, capsys):
    with pytest.raises(SystemExit) as ended:
        main([flag])
    assert (ended.value.code, capsys.readouterr().out) == (0, f"torchdag {td.__version__}\n")


def test_an_onnx_model_records_it(tmp_path):
    builder = td.Builder()
    builder.add(td.layers.ReLU(), builder.input("x", (1, 2)))
    td.export_onnx(builder.build(), td.Scope(), tmp_path / "net.onnx")
    assert onnx.load(tmp_path / "net.onnx").producer_version == td.__version__
