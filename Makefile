PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WHAT ?= stream
ARGS ?=

.PHONY: demo test lint bench quality chaos soak lock install

demo: install
	$(BIN)/juggler demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.$(WHAT) $(ARGS)

quality: install
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.quality $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.chaos.soak

install: $(VENV)/.installed

# constraints.txt has the versions that were tested.
lock: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.15 --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

UV_INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV_INSTALL) --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(UV_INSTALL) --constraint constraints.txt --group dev
	-command -v chromium chromium-browser || $(BIN)/playwright install chromium
	@touch $@
