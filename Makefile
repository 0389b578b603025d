# Each target creates .venv and installs what it needs, CuPy included where there is a GPU.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin

# The newest CUDA that the driver runs: 12, 13, or nothing without a GPU.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
# CUDA 13 cannot compile for cards older than compute capability 7.5.
OLD_CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '$$1 < 7.5')
CUDA := $(if $(DRIVER),$(if $(filter 12,$(DRIVER))$(OLD_CARDS),cuda12,cuda13))

export PATH := $(BIN):$(PATH)

.PHONY: demo test test-emulated lint clean

demo: $(VENV)/has-core $(CUDA:%=$(VENV)/has-%)
	egs/synth/run.sh

test: $(VENV)/has-test $(CUDA:%=$(VENV)/has-%)
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n logical --maxprocesses=8 --dist=worksteal $(PYTEST_ARGS)

# The GPU tests with no GPU: g++ compiles the kernels for the emulator in tests/emulator.
test-emulated: $(VENV)/has-test
	PYTHONPATH="$(CURDIR)/tests/emulator" OMP_NUM_THREADS=1 \
	  "$(BIN)/python" -m pytest -n logical --maxprocesses=8 -m gpu $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

clean:
	rm -rf $(VENV) build dist *.egg-info egs/*/work

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# has-core installs the package, and has-NAME the package with its extra NAME.
$(VENV)/has-%: pyproject.toml $(wildcard bin/*) | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@

.NOTPARALLEL:
