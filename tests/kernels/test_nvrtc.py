"""NVRTC on generated kernels. tests/conftest.py also compiles each kernel that a GPU test generates."""

import pytest
from on_gpu import assert_stays_in_registers

from torchdag.kernels import nvrtc
from torchdag.kernels.codegen import Form, kernel_source
from torchdag.kernels.formulas import NUMBERS

SQUARE = Form(False, False, 2, 1, 0, (False, False), (NUMBERS["mul"], 1, 0, 0, 0))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    try:
        nvrtc._library()
    except OSError:
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))


@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize("is_huge", [False, True])
def test_a_kernel_with_the_most_operands_and_every_formula_stays_in_registers(is_double, is_huge):
    inputs, code = 39, [NUMBERS["copy"], 39, 0, 0, 0]
    for slot in range(1, inputs):
        code += [slot % len(NUMBERS), 39, 39, slot, 40, NUMBERS["mul_add"], 39, 39, slot, slot - 1]
    form = Form(is_double, is_huge, 5, inputs, 1, (True, *[False] * inputs), tuple(code))
    assert form.fits() and not form._replace(axes=12).fits()
    assert_stays_in_registers(kernel_source(form))


def test_local_memory_would_be_noticed():
    source = 'extern "C" __global__ void fused(int* p) { int a[99] = {}; a[p[0]] = 1; a[p[1]] += 2; p[0] = a[p[2]]; }'
    with pytest.raises(AssertionError, match="stack frame"):
        assert_stays_in_registers(source)


def test_the_cache_on_disk_serves_each_source_and_gpu_and_outlives_damage(tmp_path, monkeypatch):
    compiled, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *given: compiled.append(given) or compile_source(*given))
    wanted = [(kernel_source(form), gpu) for form in (SQUARE, SQUARE._replace(axes=3)) for gpu in ((8, 0), (9, 0))]
    images = [nvrtc.cubin(*it) for it in wanted]
    assert len(set(images)) == 4 and all(image.startswith(b"\x7fELF") for image in images)
    assert [nvrtc.cubin(*it) for it in wanted] == images and compiled == wanted
    for file in tmp_path.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-100])
    assert nvrtc.cubin(*wanted[0]) == images[0]


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "torchdag_kernels").touch()
    assert nvrtc.cubin(kernel_source(SQUARE), (8, 0)).startswith(b"\x7fELF")


def test_an_error_quotes_the_compiler():
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        nvrtc.cubin("__global__ void fused() { nonsense(); }", (8, 0))
