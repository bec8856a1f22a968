PYTHON ?= python3
FAMILY_TESTS := tests/test_families.py tests/quant/test_experts.py
UV := uv==0.13.15
BIN := $(CURDIR)/.venv/bin
# DVC starts each stage with the first `python` on the PATH.
export PATH := $(BIN):$(PATH)

.PHONY: run test test-families gpu-check venv peers

run: venv
	"$(BIN)/dvc" repro

test: venv
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	OMP_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The Transformers that LFM2 needs goes into a folder of its own, in front of the pinned one.
test-families: venv
	uv pip install --python .venv/bin/python --compile-bytecode --no-deps --target .venv/transformers-5.0.0 transformers==5.0.0
	PYTHONPATH="$(CURDIR)/.venv/transformers-5.0.0" OMP_NUM_THREADS=1 pytest -k lfm2 $(FAMILY_TESTS)

gpu-check: venv
	"$(BIN)/python" -m benchmarks.gpu_check

venv: .venv/installed

# What the benchmarks need besides, with the pinned packages held as they are.
peers: venv
	.venv/bin/uv pip install --python .venv/bin/python --compile-bytecode -c requirements.txt -r pyproject.toml --extra peers

# Bytecode is compiled now, or every stage would take twice as long to import its libraries.
.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Quantmill needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet $(UV)
	.venv/bin/uv pip install --python .venv/bin/python --compile-bytecode --no-deps -r requirements.txt -e .
	touch $@
