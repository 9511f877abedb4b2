# Each target sets up .venv first. PYTHON picks the interpreter for it.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
# The pins are those tested on Python 3.11. A later Python takes the newest versions.
PINS = $(shell $(BIN)/python -c "import sys; print('-c constraints.txt' * (sys.version_info < (3, 12)))")
# Without bytecode, each child process of the tests compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart demo test test-most test-shipped-compiler exhaustive quick lowest lint

quickstart: $(VENV)/.installed
	$(BIN)/benchharness compare muon

demo: $(VENV)/.installed
	$(BIN)/python -m benchharness.main --model=fully_connected --dataset=digits

test: $(VENV)/.installed-dev
	@$(MAKE) --no-print-directory -j 2 test-most test-shipped-compiler

test-most:
	$(BIN)/pytest -n 2 --dist worksteal -m "not exhaustive and not shipped_compiler"

# XLA reads its flags once in a process. Only the files with the mark are collected.
test-shipped-compiler:
	@output=$$(XLA_FLAGS= $(BIN)/pytest -q -m "not exhaustive and shipped_compiler" \
		$$(grep -rl --include='test_*.py' mark.shipped_compiler tests) 2>&1); \
		code=$$?; printf '\nshipped_compiler:\n%s\n' "$$output"; exit $$code

exhaustive: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m exhaustive

quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "quick and not exhaustive"

# The core tests, in an environment of their own with the oldest JAX libraries that we declare.
lowest:
	$(PYTHON) -m venv $(VENV)/lowest
	$(VENV)/lowest/bin/pip install --quiet -c constraints-lowest.txt -e '.[text]' pytest
	$(VENV)/lowest/bin/pytest -m "not slow and not exhaustive" tests/training/trial tests/test_promises.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) -e '.[dev]'
	touch $@ $(VENV)/.installed
