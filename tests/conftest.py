import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    # TF32 convolutions, torch's default on CUDA, are too coarse for the references.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param
