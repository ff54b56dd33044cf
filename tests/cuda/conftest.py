import pytest
import torch

from torchdag.runtime.replay import capture


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def captures(monkeypatch):
    """Gets an item for each CUDA graph that is captured."""
    made, original = [], capture.capture

    def capture_and_list(device, launch):
        made.append(device)
        return original(device, launch)

    monkeypatch.setattr(capture, "capture", capture_and_list)
    return made
