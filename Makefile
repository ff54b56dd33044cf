PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint asan arm cuda-check cuda-link gpu-check

demo: $(INSTALLED)
	$(BIN)/python examples/train_digits.py

WORKERS := --numprocesses=auto --maxprocesses=8 --dist=worksteal

# With a process on each core, idle OpenMP threads must sleep rather than spin.
# The second run is of the CUDA path, on the device that tests/emulator provides.
test: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest $(WORKERS)
	OMP_WAIT_POLICY=PASSIVE PYTHONPATH=tests $(BIN)/python -m pytest -p emulator -m gpu tests/cuda tests/cuda_model tests/kernels \
		tests/conformance/test_conformance.py -k 'graphed or not test_conformance' $(WORKERS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The tests, with the extension built under AddressSanitizer and UndefinedBehaviorSanitizer in a cache of its own.
# Python is not built with them, so their library is preloaded, and the C++ one too, or the first exception aborts.
# It holds freed memory back, so the test of the process's size is left out.
SANITIZE := -O1 -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
SANITIZED = CXX="$(CURDIR)/build/asan/c++" TORCH_EXTENSIONS_DIR="$(CURDIR)/build/asan" OMP_NUM_THREADS=1 \
	LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 OMP_WAIT_POLICY=PASSIVE
TESTS ?= tests

asan: $(INSTALLED)
	mkdir -p build/asan
	printf '#!/bin/sh\nunset LD_PRELOAD\nexec $(CXX) "$$@" $(SANITIZE)\n' > build/asan/c++ && chmod +x build/asan/c++
	$(SANITIZED) $(BIN)/python -c 'from torchdag.kernels import load_extension; assert load_extension()'
	$(SANITIZED) $(BIN)/python -m pytest --capture=sys -k 'not test_memory_is_flat' $(TESTS)

# The kernels' tests on an emulated 64-bit ARM processor, with Debian's Python and an ARM build of torch.
# It needs Debian's mmdebstrap, qemu-user and g++-aarch64-linux-gnu. The compiler and ninja run unemulated.
ARM := $(CURDIR)/build/arm
ARM_TESTS ?= tests/kernels/test_gemm.py tests/kernels/test_gemm_axes.py tests/kernels/test_convolution_kernels.py \
	tests/kernels/test_fused.py tests/kernels/test_max_pool.py tests/kernels/test_split_backward.py \
	tests/kernels/test_update.py tests/runtime/test_lowering.py tests/runtime/passes/test_before_and_after.py
# pip would choose torch's dependencies for this machine, so they are listed below.
FOR_ARM := --only-binary=:all: --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
EMULATED = PYTHONPATH="$(CURDIR):$(ARM)/packages" PATH="$(abspath $(BIN)):$$PATH" CXX="$(ARM)/c++" \
	TORCH_EXTENSIONS_DIR="$(ARM)/extensions" OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE "$(ARM)/python"

arm: $(ARM)/python
	$(EMULATED) -c 'from torchdag.kernels import load_extension; assert load_extension()'
	$(EMULATED) -m pytest $(ARM_TESTS)

$(ARM)/python: | $(INSTALLED)
	rm -rf "$(ARM)" && mkdir -p "$(ARM)"
	mmdebstrap --variant=extract --architectures=arm64 --include=python3,libpython3-dev,libstdc++6 bookworm "$(ARM)/root"
	$(BIN)/python -m pip install --quiet --target "$(ARM)/packages" $(FOR_ARM) --no-deps torch==2.9.1
	$(BIN)/python -m pip install --quiet --target "$(ARM)/packages" $(FOR_ARM) \
		filelock fsspec jinja2 networkx numpy protobuf pytest setuptools sympy tqdm typing_extensions
	printf '#!/bin/sh\nexec aarch64-linux-gnu-g++ -idirafter "$(ARM)/root/usr/include" "$$@"\n' > "$(ARM)/c++"
	printf '#!/bin/sh\nPYTHONHOME="$(ARM)/root/usr" exec qemu-aarch64 -cpu cortex-a72 -L "$(ARM)/root" -0 "$$0" "$(ARM)/root/usr/bin/python3" "$$@"\n' > "$@"
	chmod +x "$(ARM)/c++" "$@"

# Compiles the CUDA sources without running them. It needs nvcc, but no GPU and no CUDA build of torch.
CUDA_HOME ?= $(shell $(BIN)/python -c 'from torchdag.kernels.build import cuda_toolkit; print(cuda_toolkit())')
TORCH_INCLUDE = $(shell $(BIN)/python -c 'import torch; print(torch.__path__[0])')/include
# torch passes these to nvcc for every extension.
TORCH_NVCC_FLAGS := --expt-relaxed-constexpr -D__CUDA_NO_HALF_OPERATORS__ -D__CUDA_NO_HALF_CONVERSIONS__ \
	-D__CUDA_NO_BFLOAT16_CONVERSIONS__ -D__CUDA_NO_HALF2_OPERATORS__
# A kernel must fit in registers. Local memory, which stack frames and spills use, is off the chip.
IN_REGISTERS := -Xptxas --warn-on-local-memory-usage,--warn-on-spills,--warning-as-error
GPUS := -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90

# The kernels need no Python, so they can be compiled while that is being installed.
build/cuda/checked: $(wildcard csrc/cuda/* csrc/common/*)
	mkdir -p build/cuda
	cd build/cuda && nvcc -std=c++17 -O3 --threads 2 $(GPUS) -Werror all-warnings $(IN_REGISTERS) $(TORCH_NVCC_FLAGS) \
		-c ../../csrc/cuda/*.cu
	touch $@

cuda-check: build/cuda/checked $(INSTALLED)
	$(CXX) -std=c++20 -Wall -Werror -fsyntax-only -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE \
		-isystem "$(TORCH_INCLUDE)" -isystem "$(CUDA_HOME)/include" csrc/cuda/binding.cpp

# Builds, links and loads the CUDA library against a CUDA build of torch. It needs nvcc, but no GPU.
# CUDA_PYTHON names a Python that has such a torch. Without it, this makes an environment of 5.5 GB.
CUDA_VENV := build/cuda-venv

cuda-link: $(if $(CUDA_PYTHON),,$(CUDA_VENV)/.installed)
	PYTHONPATH="$(CURDIR)" $(or $(CUDA_PYTHON),$(CUDA_VENV)/bin/python) benchmarks/gpu_build.py --link

$(CUDA_VENV)/.installed: pyproject.toml
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet torch==2.14.1 --editable .
	touch $@

# Builds, tests and benchmarks on a GPU, with the Python that is there. It installs nothing. See docs/gpu-check.md.
DEVICE ?= cuda

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --device $(DEVICE) $(if $(MINUTES),--minutes $(MINUTES)) $(PARTS)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@
