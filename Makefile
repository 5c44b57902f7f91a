PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
PEERS := .venv-peers
VLLM := .venv-vllm
GPU_TESTS := -m "gpu or triton" -n auto --dist worksteal
# Each tensor gets an allocation of its own, so that its ends are seen. Graphs cannot be captured that way.
SANITIZER := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no
CUDA_TESTS := tests/backends/gpu/test_sm90_tma_gemm.py tests/backends/gpu/test_gpu_gemm.py

# Packages are installed without bytecode. If Python could not keep it, each test's subprocess would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test suite test-all test-peers test-makers test-vllm test-installs test-builds lint exhaustive bench cross-tools
.PHONY: test-gpu test-gpu-sanitized bench-gpu bench-calibration docs

demo: $(VENV)/.base
	rm -rf out/demo
	$(BIN)/narrowfloat quantize HuggingFaceTB/SmolLM2-135M-Instruct --scheme nvfp4 -o out/demo

test: lint docs suite

test-all: CASES := --all-cases
test-all: test

suite: $(VENV)/.test cross-tools
	$(BIN)/pytest -q -n auto --dist worksteal $(CASES)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Builds the manual into site/. A broken link or anchor fails the build.
docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build

test-peers: test-makers test-vllm

# The makers' own code for the dialects that `test` cannot afford. It needs micromamba, for llama.cpp.
test-makers: $(PEERS)/.peers
	PATH="$(abspath $(PEERS))/bin:$$PATH" pytest -q tests/peers --ignore tests/peers/vllm

# vLLM's own wheel, on a CPU. Its environment lacks what tests/conftest.py imports.
test-vllm: $(VLLM)/.vllm
	$(VLLM)/bin/pytest -q --confcutdir tests/peers/vllm tests/peers/vllm

# A wheel, the sdist and a git URL, each in a clean environment. It needs micromamba, for the Pythons, and Clang.
test-installs: $(VENV)/.test
	NARROWFLOAT_TEST_INSTALLS=1 $(BIN)/pytest -v tests/installs/test_installs.py

# The kernels with Clang and under the sanitizers, then the Python bindings under the sanitizers.
test-builds: $(VENV)/.test cross-tools
	NARROWFLOAT_TEST_BUILDS=1 $(BIN)/pytest -v tests/backends/cpu/test_cpu_builds.py tests/installs/test_sanitized_extensions.py

# These three use the environment that is active, because torch must be the build for your GPU.
test-gpu:
	$(PYTHON) -m pytest -q $(GPU_TESTS)
	TRITON_OVERRIDE_ARCH=sm80 $(PYTHON) -m pytest -q $(GPU_TESTS)
	TRITON_OVERRIDE_ARCH=sm75 $(PYTHON) -m pytest -q $(GPU_TESTS) $(CUDA_TESTS) tests/ops/test_gemm.py
	$(PYTHON) tests/backends/exhaustive_float32.py --gpu

test-gpu-sanitized:
	$(SANITIZER) --padding 64 $(PYTHON) -m pytest -q $(GPU_TESTS) $(CUDA_TESTS) tests/stress/test_random_calls.py \
		-k "not (graph or chain or afresh or scratch or compile_little)"
	for tool in racecheck synccheck; do \
		$(SANITIZER) --tool $$tool --kernel-name regex='sm(75|90)_.*_gemm' $(PYTHON) -m pytest -q $(GPU_TESTS) \
			$(CUDA_TESTS) -k "(every_config or size_class) and bfloat16" || exit; \
	done

bench-gpu:
	$(PYTHON) benchmarks/scoreboard.py gpu

# It needs a GPU and llmcompressor. PROSE is the held-out prose, whose source docs/accuracy.md gives.
bench-calibration:
	$(if $(PROSE),,$(error pass PROSE=FILE; see docs/accuracy.md))
	$(PYTHON) benchmarks/calibration_accuracy.py --prose "$(PROSE)" --expanded openai-community/gpt2 --device cuda --jobs 12
	$(PYTHON) benchmarks/calibration_speed.py

exhaustive: $(VENV)/.base
	$(BIN)/python tests/backends/exhaustive_float32.py

bench: $(VENV)/.test
	$(BIN)/python benchmarks/scoreboard.py cpu

# The NEON kernels are cross-compiled and run under qemu. Without root and apt, that one test is skipped.
cross-tools:
	@if ! (command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && command -v cmake) >/dev/null \
		&& [ "$$(uname -m) $$(id -u)" = "x86_64 0" ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq qemu-user g++-aarch64-linux-gnu cmake; \
	fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

# Only the extra's packages are installed, because building the site does not need the compiled library.
$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q $$($(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['docs'])")
	touch $@

# Without their dependencies, which would replace torch and transformers.
$(PEERS)/.peers: $(SOURCES) tests/peers/requirements.txt
	$(MAKE) VENV=$(PEERS) $(PEERS)/.test
	$(PEERS)/bin/pip install -q --no-compile --no-deps --ignore-requires-python -r tests/peers/requirements.txt
	micromamba create -q -y -p $(abspath $(PEERS))/llama -c conda-forge llama.cpp
	touch $@

# narrowfloat is linked from the peers' environment, so that it is not compiled again.
$(VLLM)/.vllm: $(PEERS)/.peers tests/peers/vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install -q --no-compile torch==2.13.0
	$(VLLM)/bin/pip install -q --no-compile --no-deps -r tests/peers/vllm/requirements.txt
	ln -sf $(abspath $(PEERS))/lib/python*/site-packages/*narrowfloat* $(VLLM)/lib/python*/site-packages/
	touch $@

# executorch pins a newer torch than the tests do, but works with theirs. What it imports is in the test extra.
$(VENV)/.test: $(SOURCES) Makefile | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e ".[test]"
	$(BIN)/pip install -q --no-compile --no-deps executorch==1.6.0
	touch $@ $(VENV)/.base
