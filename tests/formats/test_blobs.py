import numpy as np
import pytest
from wire import field, layer, shape

import torchdag as td
from torchdag.formats.blobs import decode_blob, encode_blob, read_blob, write_blob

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
    write_blob(path, array)
    blob = read_blob(path)
    assert (blob.shape, blob.tolist(), blob.flags.writeable) == (array.shape, array.tolist(), True)


def test_doubles_and_their_diffs_have_fields_of_their_own():
    data = np.array([1 / 3, 2])
    encoded = encode_blob(data, -data)
    assert encoded == shape(2) + field(8, data.tobytes()) + field(9, (-data).tobytes())
    assert decode_blob(encoded, "it").tolist() == data.tolist()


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
