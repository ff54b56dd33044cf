import errno
import os
import stat

import pytest

import torchdag as td

NET = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 2 } } }'


@pytest.fixture
def net():
    return td.Net.parse(NET)


def test_a_full_disk_leaves_the_old_file_whole(net, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "net.prototxt"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(td.Error, match="net.prototxt.*No space left"):
        net.save(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs file modes and links")
def test_saving_keeps_ordinary_modes_and_links(net, tmp_path):
    plain, new, link = tmp_path / "plain", tmp_path / "new", tmp_path / "link"
    plain.touch()
    net.save(new)
    assert new.stat().st_mode == plain.stat().st_mode

    plain.chmod(0o640)
    link.symlink_to(plain)
    net.save(link)
    assert link.is_symlink()
    assert plain.read_text() == net.to_prototxt()
    assert stat.S_IMODE(plain.stat().st_mode) == 0o640


def test_bad_paths_are_named(net, tmp_path):
    with pytest.raises(td.Error, match="absent.prototxt.*cannot be read"):
        td.Net.load(tmp_path / "absent.prototxt")
    with pytest.raises(td.Error, match="absent.*cannot be written"):
        net.save(tmp_path / "absent" / "net.prototxt")
    with pytest.raises(td.Error, match="folder"):
        net.save(tmp_path)
