PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint asan cuda-check

demo: $(INSTALLED)
	$(BIN)/python examples/train_digits.py

# With a process on each core, idle OpenMP threads must sleep rather than spin.
test: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8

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

# Compiles the CUDA sources without running them. It needs nvcc, but no GPU and no CUDA build of torch.
CUDA_HOME ?= $(shell $(BIN)/python -c 'from torchdag.kernels.build import cuda_toolkit; print(cuda_toolkit())')
TORCH_INCLUDE = $(shell $(BIN)/python -c 'import torch; print(torch.__path__[0])')/include
# torch passes these to nvcc for every extension.
TORCH_NVCC_FLAGS := --expt-relaxed-constexpr -D__CUDA_NO_HALF_OPERATORS__ -D__CUDA_NO_HALF_CONVERSIONS__ \
	-D__CUDA_NO_BFLOAT16_CONVERSIONS__ -D__CUDA_NO_HALF2_OPERATORS__

cuda-check: $(INSTALLED)
	mkdir -p build/cuda
	cd build/cuda && nvcc -std=c++17 -O3 -arch=sm_80 -Werror all-warnings $(TORCH_NVCC_FLAGS) -c ../../csrc/cuda/*.cu
	$(CXX) -std=c++20 -Wall -Werror -fsyntax-only -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE \
		-isystem "$(TORCH_INCLUDE)" -isystem "$(CUDA_HOME)/include" csrc/cuda/binding.cpp

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
