# Each target does the set-up that it needs. docs/building.md has the variables.

PYTHON ?= python3
CUDA ?= AUTO
BUILD ?= build/make
JOBS ?= $(shell nproc)
PREFIX := .venv

# CUDA=AUTO builds for the cards that are present, and without CUDA if there is none. This is decided
# on every run, so a build folder follows a driver or a card that comes later.
ifneq ($(CUDA),OFF)
GPUS := $(or $(CUDAARCHS),$(shell scripts/gpu-architectures))
endif
ifeq ($(CUDA) $(GPUS)$(CUDACXX),AUTO none)
WITH_CUDA := OFF
else
WITH_CUDA := $(CUDA:AUTO=ON)
endif

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Checkouts share one cache, and so does the test that builds a clone.
export CCACHE_BASEDIR := $(CURDIR)
# Without bytecode, each process that a test starts would compile torch or vLLM anew.
export PYTHONDONTWRITEBYTECODE :=

BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
CCACHE = $(shell command -v ccache)
CXX_FOLDERS := include src cli python tests bench examples
CXX_FILES = $(shell find $(CXX_FOLDERS) -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
NEWEST := build/newest
VLLM := build/vllm
VLLM_VERSIONS := 0.35.0 0.36.0
VLLM_PIP := $(BIN)/uv pip install --quiet --python $(VLLM)
CACHE := build/demo/kv-cache.safetensors

.PHONY: install wheel dist demo test install-newest test-newest test-vllm sweep sanitize-gpu bench-nvcomp lint format packages test-packages clean

install: wheel
	$(BIN)/cmake --build $(BUILD) --target widelane
	$(BIN)/cmake --install $(BUILD) --prefix $(PREFIX) > /dev/null
	$(PIP) install --force-reinstall --no-deps $(BUILD)/dist/widelane-*.whl
	@echo "Installed the Python package in .venv, and the C++ library in $(PREFIX)."
ifeq ($(CUDA) $(WITH_CUDA),AUTO OFF)
	@echo "No supported GPU was found, so this build is for the CPU only. CUDA=ON builds for all GPUs."
endif

# The wheel, the C++ tests and clang-tidy share one build folder, so nothing is compiled twice.
wheel: .venv/build.installed $(if $(filter OFF,$(WITH_CUDA)),,.venv/nvcc.installed)
	rm -rf $(BUILD)/dist
	$(BIN)/python -m build --wheel --no-isolation --skip-dependency-check --outdir $(BUILD)/dist \
	  -Cbuild-dir=$(BUILD) \
	  -Ccmake.define.WIDELANE_CUDA=$(WITH_CUDA) \
	  -Ccmake.define.CMAKE_CUDA_ARCHITECTURES='$(or $(filter-out none unknown,$(GPUS)),all)' \
	  -Ccmake.define.WIDELANE_TESTS=ON \
	  -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) \
	  -Ccmake.define.CMAKE_CUDA_COMPILER_LAUNCHER=$(CCACHE)

dist: .venv/nvcc.installed .venv/dist.installed
	$(BIN)/python scripts/dist.py

# PyTorch downloads while Widelane compiles. Not so with CUDA, since installing PyTorch may replace
# packages of NVIDIA's that the compiler is reading.
demo: .venv/build.installed
	$(MAKE) --no-print-directory $(if $(filter OFF,$(WITH_CUDA)),--jobs=2 SIDE_BY_SIDE=1) wheel $(CACHE)
	$(MAKE) --no-print-directory --old-file=wheel install
	$(BIN)/widelane bench $(CACHE)

$(CACHE): examples/save_kv_cache.py | .venv/demo.installed
	$(BIN)/python examples/save_kv_cache.py LICENSE $@

# It reads the whole card's free memory, which tests beside it would change.
ALONE = tests/python/test_video.py::test_ten_thousand_calls_leak_no_memory[cuda]

test: test-packages install .venv/test.installed
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(BIN)/python -m pytest '$(ALONE)'
	OMP_NUM_THREADS=1 WIDELANE_BUILD_DIR=$(BUILD) $(BIN)/python -m pytest -n $(JOBS) \
	  --dist loadfile --no-loadscope-reorder --deselect '$(ALONE)'

# The tests of all that depends on the release of torch or transformers.
ADAPTERS = tests/sweep tests/format/test_golden_kv.py tests/format/test_golden_store.py \
  $(patsubst %,tests/python/test_%.py,activations attach attach_in_place attach_lossy attention \
    backend backend_models cache_checks calibrate calibrated checkpointed_cache compile distributed \
    dump_cache evaluate evaluate_tp generate identity micro_batches offloaded_cache prefix \
    prefix_checkpoints tensors weights weights_models) \
  $(addprefix tests/python/test_plan_models.py::test_,caches_are_those_of_a_real_model \
    the_readers_defaults_are_those_of_transformers)

test-newest: test-packages install-newest
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -n $(JOBS) --dist loadfile $(ADAPTERS)

# Every architecture, on the oldest and the newest transformers. It writes docs/models.md.
sweep: install .venv/test.installed install-newest
	$(BIN)/python tests/sweep/sweep.py --json build/sweep.json
	$(NEWEST)/bin/python tests/sweep/sweep.py --beside build/sweep.json --table docs/models.md
	$(BIN)/python tests/sweep/weights.py
	$(NEWEST)/bin/python tests/sweep/weights.py
	for python in $(BIN)/python $(NEWEST)/bin/python; do \
	  $$python tests/sweep/plan_sizes.py && $$python tests/sweep/plan_fields.py || exit; \
	done

install-newest: wheel $(NEWEST)/installed
	$(BIN)/uv pip install --quiet --python $(NEWEST) --reinstall --no-deps $(BUILD)/dist/widelane-*.whl

$(NEWEST)/installed: pyproject.toml | .venv/build.installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(NEWEST)
	$(BIN)/uv pip install --quiet --python $(NEWEST) --group newest
	@touch $@

# The build for CPUs generates. Without a GPU the official packages cannot, but their schedulers run
# on the same dependencies.
test-vllm: test-packages wheel $(VLLM)/installed
	$(VLLM_PIP) --reinstall --no-deps $(BUILD)/dist/widelane-*.whl
	for version in $(VLLM_VERSIONS); do \
	  PYTHONPATH=$(VLLM)/$$version OMP_NUM_THREADS=1 $(VLLM)/bin/python -m pytest tests/vllm \
	    --ignore tests/vllm/test_engines.py || exit; \
	done
	$(VLLM)/bin/python -m pytest tests/vllm/test_engines.py

# The keys that tests/vllm/test_keys.py pins depend on the version of transformers.
$(VLLM)/installed: pyproject.toml | .venv/build.installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VLLM)
	printf 'torch==2.13.0\ntransformers==5.19.0\n' > $(VLLM)/overrides.txt
	$(VLLM_PIP) --override $(VLLM)/overrides.txt --group vllm
	for version in $(VLLM_VERSIONS); do \
	  $(VLLM_PIP) --no-deps --target $(VLLM)/$$version vllm==$$version || exit; \
	done
	@# `vllm serve` asks for its version under the official name.
	cd $(VLLM)/lib/python*/site-packages && mkdir vllm-0.32.0+cpu.dist-info && \
	  printf 'Name: vllm\nVersion: 0.32.0+cpu\n' > vllm-0.32.0+cpu.dist-info/METADATA
	@touch $@

# Needs a GPU, and compute-sanitizer from a CUDA toolkit. The sanitizer makes launches wait, which
# two tests forbid. It is too slow for 4 GiB, for ten thousand calls and for the look-back's
# deadline. Because launches wait, it can run only those collectives in which the host does the
# waiting. Without a limit on queued launches, racecheck takes more than 100 GiB of host memory for
# the tests of `calibrated`. It also stops with an internal error, "failure to track a kernel
# launch", on two tests that launch from many threads. Other tests cover their kernels.
NOT_SANITIZED := *Huge*:*NeitherWait*:*DoNotWait*:*Lookback*:*TenThousand*:*Calibrated*
NOT_RACECHECKED := Soak.*:*GpuTransfers.FromSeveralThreads*

sanitize-gpu: wheel
	$(BIN)/cmake --build $(BUILD) --target widelane_test widelane_collectives_test widelane_fuzz_test
	for tool in memcheck racecheck synccheck; do \
	  filter='*Gpu*-$(NOT_SANITIZED)'; \
	  if [ $$tool = racecheck ]; then filter="$$filter:$(NOT_RACECHECKED)"; fi; \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(BUILD)/bin/widelane_test \
	    --gtest_filter="$$filter" || exit; \
	  compute-sanitizer --tool $$tool --error-exitcode 1 --force-synchronization-limit 1 \
	    $(BUILD)/bin/widelane_test --gtest_filter='*Calibrated*Gpu*' || exit; \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(BUILD)/bin/widelane_collectives_test \
	    --gtest_filter='*Gpu.Blocking*:*EightRanks*Gpu' || exit; \
	done
	$(addprefix WIDELANE_CORPUS=,$(wildcard build/fuzz/corpus)) compute-sanitizer --error-exitcode 1 \
	  $(BUILD)/bin/widelane_fuzz_test --gtest_filter='*Gpu*'

bench-nvcomp: .venv/nvcomp.installed install $(CACHE)
	$(BIN)/cmake --build $(BUILD) --target bench_nvcomp
	$(BUILD)/bin/bench_nvcomp $(CACHE) 16KiB 128KiB 1MiB 32MiB 256MiB

# mypy reads torch's and numpy's types, and clang-tidy the headers of the benchmark's peer.
lint: .venv/nvcomp.installed wheel .venv/lint.installed .venv/test.installed
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py --build $(BUILD) --jobs $(JOBS) $(CXX_FOLDERS)

format: .venv/lint.installed
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf build

packages:
	@scripts/install-packages build

test-packages:
	@scripts/install-packages

$(BIN)/python: | packages
	$(PYTHON) -m venv .venv

# Each environment step leaves a file, so that a second run needs no network.
.venv/pip.installed: | $(BIN)/python
	$(PIP) install 'pip>=25.1'
	@touch $@

.venv/build.installed: pyproject.toml | .venv/pip.installed
	$(PIP) install --group build
	$(BIN)/python -m scikit_build_core.build requires --mode=wheel \
	  | $(BIN)/python -c 'import json, sys; print(*json.load(sys.stdin), sep="\n")' > $@.txt
	grep -v ^nvidia- $@.txt | $(PIP) install --requirement /dev/stdin
	@touch $@

# The rest of the build's requirements is the CUDA compiler.
.venv/nvcc.installed: .venv/build.installed
	$(PIP) install --requirement $<.txt
	@touch $@

.venv/%.installed: pyproject.toml | .venv/pip.installed
	$(PIP) install --no-compile --group $*
	@touch $@

# Two pips must not write to one environment at once. JOBS sets the compilers' parallelism.
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif
