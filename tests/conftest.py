import gc

import pytest
import torch
from on_gpu import assert_stays_in_registers

from torchdag.kernels import generated
from torchdag.runtime.plan import plan
from torchdag.runtime.trace.ir import all_calls
from torchdag.runtime.trace.sizes import assumptions
from torchdag.runtime.trace.substitute import Substitution
from torchdag.runtime.trace.verifier import verify_trace


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU, or the emulator in tests/emulator"))


def pytest_collection_finish():
    """Planning makes many small objects. Left alone, the collector would walk all of torch and the tests for them."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    # TF32 convolutions, torch's default on CUDA, are too coarse for the references.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(autouse=True)
def kernels_without_local_memory(request):
    """Every CUDA kernel that a test generates must compile for real GPUs, and keep its values in registers."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    sources, kernel_source = [], generated.kernel_source
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generated, "kernel_source", lambda form: sources.append(kernel_source(form)) or sources[-1])
        yield
    for source in set(sources):
        assert_stays_in_registers(source)


@pytest.fixture(autouse=True)
def verified_traces(request):
    """Every trace that a test makes must be sound, after recording and after each pass."""
    faults, optimize = [], plan.optimize

    def optimize_and_verify(trace, optimizations, show):
        verified = None

        def verify(stage, trace):
            nonlocal verified
            state = [*all_calls(trace.calls)], len(trace.calls), dict(trace.kept), [*trace.returned]
            if state != verified:  # most passes leave most traces as they are
                verified, for_this_shape = state, Substitution(assumptions().value).trace(trace)
                faults.extend(f"After {stage}: {fault}" for fault in verify_trace(for_this_shape))

        verify("recording", trace)
        optimize(trace, optimizations, lambda *stage: (verify(*stage), show(*stage)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "optimize", optimize_and_verify)
        yield
    assert not faults or request.node.get_closest_marker("unverified"), faults[:5]
