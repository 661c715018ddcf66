# Each target installs what it needs: Debian's packages into the system, Python's into .venv.
#
#   make demo    quantize a Llama-sized layer; print its error, kernel and speed
#   make test    the C++ and Python tests, and the examples; GPU tests are skipped without a GPU
#   make quick   the tests that take seconds, and every linter but clang-tidy
#   make lint    clang-format, clang-tidy, ruff, mypy, and the direction of includes
#   make build   the library and command in build/, the Python package in build/python/
#   make costs   refit the Hopper kernels' cost model to bench/calibrate/samples; needs nvcc, and no GPU
#   make wheel   a manylinux wheel for every card, in dist/; needs nvcc, and micromamba, mamba or conda
#   make test-sanitizers, test-aarch64, test-old-cpus, test-package, test-engines    what else CI runs

SHELL := bash
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
CLANG_FORMAT ?= clang-format-14
CMAKE_FLAGS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/build/python
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CMAKE_GENERATOR := Ninja
export CTEST_PARALLEL_LEVEL := $(JOBS)
# Tests run side by side, so an idle OpenMP thread must give its core up.
test quick test-sanitizers test-aarch64 test-old-cpus: export OMP_WAIT_POLICY := passive
# With the same compiler and relative paths, ccache serves pip's builds and other clones too.
export CXX
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
CCACHE = $(shell command -v ccache)
export CMAKE_CUDA_COMPILER_LAUNCHER = $(CCACHE)
# CMake 3.25, which test-package tries, puts this flag elsewhere among the others, and ccache minds their order.
export CMAKE_CXX_COMPILER_LAUNCHER = $(if $(CCACHE),env;CCACHE_IGNOREOPTIONS=-std=c++20;$(CCACHE))

SOURCES = $(shell git ls-files '*.c' '*.cpp' '*.cu')
HEADERS = $(shell git ls-files '*.h' '*.hpp' '*.cuh')

PYTEST = pytest -q --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal

.PHONY: demo test quick lint lint-quick build build-all costs wheel test-sanitizers test-aarch64 test-old-cpus \
  test-package test-engines clean

demo: $(VENV)/.demo build
	python examples/python/demo.py

test: $(VENV)/.test build-all
	ctest --test-dir build --output-on-failure
	$(PYTEST)

quick: lint-quick $(VENV)/.test build-all
	GEMM8_TEST_PROBLEMS=40 build/gemm8_tests --gtest_brief=1
	$(PYTEST) -m 'not slow'

lint: lint-quick build-all
	scripts/install-packages clang-tidy-22 libomp-22-dev
	printf '%s\n' $(SOURCES) | xargs -n 1 -P $(JOBS) scripts/tidy

lint-quick: $(VENV)/.lint
	scripts/install-packages clang-format-14
	$(CLANG_FORMAT) --dry-run --Werror $(SOURCES) $(HEADERS)
	python scripts/check_includes.py
	ruff format --check
	ruff check
	mypy

build: $(VENV)/.build
	cmake -B build -DGEMM8_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python $(CMAKE_FLAGS)
	cmake --build build --target gemm8_package gemm8_cli

build-all: build
	scripts/install-packages libgtest-dev
	cmake -B build -DGEMM8_TESTS=ON -DGEMM8_BENCH=ON
	cmake --build build

costs: build-all
	scripts/install-packages xz-utils
	set -o pipefail; xzcat bench/calibrate/samples/*.xz | build/bench/gemm8_fit fit > build/fitted.hpp
	mv build/fitted.hpp src/cuda/sm90/cost_fitted.hpp

wheel: $(VENV)/.wheel
	scripts/build-wheel $(CMAKE_FLAGS)

test-sanitizers: $(VENV)/.build
	scripts/install-packages libgtest-dev
	cmake -B build-sanitizers -DGEMM8_CUDA=OFF -DGEMM8_CLI=OFF -DGEMM8_TESTS=ON -DGEMM8_SANITIZE=ON
	cmake --build build-sanitizers --target gemm8_tests
	ctest --test-dir build-sanitizers --output-on-failure -R '^cpp$$'

test-aarch64: $(VENV)/.build
	scripts/install-packages g++-aarch64-linux-gnu googletest qemu-user
	cmake -B build-aarch64 --toolchain cmake/aarch64.cmake -DGEMM8_CUDA=OFF -DGEMM8_CLI=OFF -DGEMM8_TESTS=ON
	cmake --build build-aarch64 --target gemm8_tests
	GEMM8_TEST_PROBLEMS=40 ctest --test-dir build-aarch64 --output-on-failure -R '^cpp$$'

# The same binary on emulated processors: one without AVX, and one with AVX2 and nothing later.
test-old-cpus: build-all
	scripts/install-packages qemu-user
	for cpu in Nehalem Haswell; do GEMM8_TEST_PROBLEMS=40 qemu-x86_64 -cpu $$cpu build/gemm8_tests \
	  --gtest_brief=1 --gtest_filter='RandomProblems.*/cpu' || exit; done

# After the build, whose compilations it takes from ccache.
test-package: $(VENV)/.wheel $(VENV)/.test build
	scripts/check-package

# The wheel, on the apache-tvm-ffi that vLLM pins, in TensorRT's plugin classes and the two newest releases of vLLM.
VLLM_OLDER = 0.35.0
VLLM_NEWER = 0.36.0
ENGINES_PATH = $(CURDIR)/build-engines/site:$(abspath $(VENV))/engines
test-engines: export OMP_WAIT_POLICY := passive
test-engines: $(VENV)/.engines $(VENV)/engines/.done $(VENV)/vllm-$(VLLM_OLDER)/.done $(VENV)/vllm-$(VLLM_NEWER)/.done build
	rm -rf build-engines/site
	CMAKE_ARGS="$(CMAKE_FLAGS)" python -m pip install --quiet --no-deps --no-build-isolation \
	  -C build-dir=build-engines --target build-engines/site .
	PYTHONPATH=$(ENGINES_PATH) pytest -q tests/engines/test_tensorrt.py
	PYTHONPATH=$(ENGINES_PATH):$(abspath $(VENV))/vllm-$(VLLM_OLDER) pytest -q -m 'not slow' tests/engines/test_vllm_*.py
	PYTHONPATH=$(ENGINES_PATH):$(abspath $(VENV))/vllm-$(VLLM_NEWER) pytest -q tests/engines/test_vllm_*.py

clean:
	rm -rf build build-* dist

$(VENV)/bin/pip:
	scripts/install-packages g++ git ccache python3-venv
	$(PYTHON) -m venv $(VENV)
	$@ install --quiet 'pip>=25.1'

# A stamp for each of pyproject.toml's dependency groups. Only one pip may run at a time. Most modules are never
# imported, so Python is left to compile those that are.
$(addprefix $(VENV)/.,build wheel demo test lint engines): $(VENV)/.%: pyproject.toml | $(VENV)/bin/pip
	flock $(VENV) $(VENV)/bin/pip install --quiet --no-compile --group $*
	touch $@

# The compiler works while the larger groups download.
$(addprefix $(VENV)/.,wheel demo test lint engines): | $(VENV)/.build

$(VENV)/engines/.done: pyproject.toml | $(VENV)/.build
	rm -rf $(@D)
	$(VENV)/bin/pip install --quiet --no-deps --no-compile --target $(@D) --group engines-alone
	touch $@

$(VENV)/vllm-%/.done: | $(VENV)/.build
	rm -rf $(@D)
	$(VENV)/bin/pip install --quiet --no-deps --no-compile --target $(@D) vllm==$*
	touch $@
