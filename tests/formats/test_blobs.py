import numpy as np
import pytest
from wire import field, layer

import torchdag as td
from torchdag.formats.blobs import encode_blob, read_blob

MEAN = np.arange(6, dtype="<f4").reshape(1, 1, 2, 3) / 7
STORED = field(1, 1) + field(2, 1) + field(3, 2) + field(4, 3) + field(5, MEAN.tobytes())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mean.binaryproto"


def test_a_mean_reads_in_its_four_axes(path):
    path.write_bytes(STORED)
    assert read_blob(path).tolist() == MEAN.tolist()


@pytest.mark.parametrize("array", [MEAN, MEAN.T, MEAN.astype(">f8"), np.array(2.5), np.arange(3), np.zeros((0, 2))])
def test_a_written_blob_reads_back(path, array):
    path.write_bytes(encode_blob(array))
    blob = read_blob(path)
    assert (blob.shape, blob.tolist(), blob.flags.writeable) == (array.shape, array.tolist(), True)


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (b"", "0 bytes"),
        (b"104 117 123\n", "text"),
        (b"\x93NUMPY\x01\x00v\x00{'descr': '<f8'}", "numpy"),
        (field(1, b"net") + layer(STORED), "caffemodel"),
        (STORED[:-3], "damaged"),
    ],
)
def test_a_wrong_file_is_called_what_it_is(path, data, pattern):
    path.write_bytes(data)
    with pytest.raises(td.Error, match=f"mean.binaryproto.*{pattern}"):
        read_blob(path)
