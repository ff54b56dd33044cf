"""The opt-in alias, for scripts that are to run unchanged."""

from __future__ import annotations

import sys

from torchdag.caffe import consent
from torchdag.interop.caffe_alias import caffe_modules


def install(*, allow_python: bool = False) -> None:
    """From now on, `import caffe` gives this package. `allow_python` lets every net import its Python layers."""
    sys.modules.update(caffe_modules())
    consent.is_given = allow_python or consent.is_given
