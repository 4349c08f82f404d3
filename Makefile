PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN = $(VENV)/bin
NATIVE = CMakeLists.txt $(shell find csrc -type f)
# Prints the major.minor version of the interpreter $(1), or nothing if it does not run.
get_python_version = $(shell $(1) -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)

.PHONY: demo test test-simulated-gpu lint sanitize benchmark gpu-check

demo: $(VENV)/.core
	$(BIN)/dnnfl demo

# The workers share the cores, so each gets one thread, and idle OpenMP threads must not spin.
test: $(VENV)/.installed
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=2 --dist=loadfile

# The GPU's Python code on a CPU. Most analyses have a second variant, which is left out for time.
test-simulated-gpu: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -p tests.simulation.plugin tests/gpu -k "not resident"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE))

# The kernel tests again, on a build with ASan and UBSan. Python itself leaks by design.
sanitize: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized \
		--config-settings=cmake.define.DNNFL_SANITIZE=ON .
	DNNFL_TEST_EXTENSION="$$(echo build/sanitized/dnnfl_fast/_core.*.so)" \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/pytest --capture=sys tests/kernels/test_kernels.py tests/kernels/test_pooling.py \
		tests/kernels/test_convolution.py tests/kernels/test_attention.py \
		tests/graph/test_convolutions.py -k "not numba and not cuda"

benchmark: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[benchmark]"
	$(BIN)/pytest benchmarks --benchmark-quiet

gpu-check: $(VENV)/.installed
	$(BIN)/python benchmarks/gpu_check.py test analyses cupy memcheck racecheck

$(VENV)/.core: EXTRAS =
$(VENV)/.installed: EXTRAS = [test,lint]
$(VENV)/.core $(VENV)/.installed: pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --editable ".$(EXTRAS)"
	touch $@ $(VENV)/.core

# The environment is missing, broken or of another Python version.
ifneq ($(call get_python_version,$(BIN)/python),$(PYTHON_VERSION))
.PHONY: create-venv
$(VENV)/.core $(VENV)/.installed: create-venv
create-venv:
	@test "$(call get_python_version,$(PYTHON))" = "$(PYTHON_VERSION)" || { \
		echo "dnnfl-fast requires Python $(PYTHON_VERSION), and '$(PYTHON)' is missing or another version." \
		"Install Python $(PYTHON_VERSION), or pass its path: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
endif
