"""What a file is when it is not what the caller took it for, judged by its first bytes."""

from __future__ import annotations

import re

_HEAD = 4096
SAFETENSORS = rb"(?s).{4}\0{4}\{"  # the length of a JSON header in eight bytes, and then the header

_KNOWN = (
    (rb"\Z", "is empty (0 bytes). Download or save it again."),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in its repository.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|meta|script)",
        "is an HTML page. Download the file itself, from its raw link, instead of the page that shows it.",
    ),
    (rb"\x89HDF\r\n", "is an HDF5 file, which holds weights or data, not what is needed here. Are two paths swapped?"),
    (SAFETENSORS, "is a safetensors file, which holds weights, not what is needed here. Are two paths swapped?"),
    (rb"\x93NUMPY", "is a numpy array (.npy), not one of Caffe's files. Read it with numpy.load."),
    (rb"PK\x03\x04", "is a zip archive or a torch checkpoint. Unpack it, or give Caffe's own file."),
    (rb"\x1f\x8b", "is compressed with gzip. Unpack it first."),
    (rb"\xff\xfe|\xfe\xff", "is UTF-16 text. Save it as UTF-8 if it is a prototxt."),
)


def known_mistake(data: bytes) -> str | None:
    """The rest of a sentence that starts with the file's name, for a file that is no Caffe file at all."""
    return next((problem for start, problem in _KNOWN if re.match(start, data[:_HEAD])), None)


def is_binary(data: bytes) -> bool:
    return re.search(rb"[\x00-\x08\x0e-\x19]", data[:_HEAD]) is not None
