PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
MAMBA ?= micromamba

BIN := $(VENV)/bin
SMOKE := $(addprefix tests/,compat releases lockstep/test_lockstep.py state/test_leaks.py trainer/test_as_stock.py \
	parity/test_hugging_face.py parity/test_sharded_parity.py parity/test_whole_batch_parity.py replay/test_replay.py)
INSTALL := $(BIN)/python -m pip install -c constraints.txt

.PHONY: demo test test-slow test-all test-oldest sweep lint bench wheel-check

demo: $(VENV)/.installed-examples
	$(BIN)/python examples/byte_gpt.py $(ARGS)

# The second run is on emulated GPUs. Its status is 5 if ARGS selects no test for them.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)
	TEST_DEVICE=emulated $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS) || [ $$? = 5 ]

test-slow:
	$(MAKE) test ARGS="-m slow $(ARGS)"

test-all:
	TEST_ALL_CASES=1 $(MAKE) test

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(SMOKE) $(ARGS)

sweep: $(VENV)/.installed-dev
	cd tests && $(abspath $(BIN))/python -m families.sweep $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-examples
	$(BIN)/python benchmarks/throughput.py $(ARGS)
	$(BIN)/python benchmarks/host_time.py $(ARGS)
	$(BIN)/python benchmarks/accumulation.py $(ARGS)
	$(BIN)/python benchmarks/split_backward.py $(ARGS)
	$(BIN)/python benchmarks/whole_batch.py $(ARGS)
	$(BIN)/python benchmarks/generation.py $(ARGS)
	$(BIN)/python benchmarks/simulation.py $(ARGS)
	$(BIN)/python benchmarks/bitwise.py $(ARGS)
	$(BIN)/python benchmarks/batch_norm.py $(ARGS)
	$(BIN)/python benchmarks/sharding.py $(ARGS)

# `make wheel-check ARGS=git` installs from the checkout's git URL in place of a wheel.
wheel-check: $(VENV)/.installed-torch
	bash .ci/install-check $(BIN)/python $(ARGS)

# conda-forge has a CPU build of the oldest torch, for the oldest Python.
$(OLDEST)/.installed: .ci/oldest.txt pyproject.toml
	$(MAMBA) create --yes --quiet --prefix $(abspath $(OLDEST)) --channel conda-forge python=3.10 'pytorch=2.9.1=cpu*' pip
	$(OLDEST)/bin/python -m pip install --quiet --requirement .ci/oldest.txt --editable .
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first and by its exact pin: asked for by a range, pip may take a CUDA build of several GB.
$(VENV)/.installed-torch: constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed-torch pyproject.toml
	$(INSTALL) -e '.[$*]'
	touch $@
