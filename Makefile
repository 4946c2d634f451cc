PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
WORKERS ?= 2
BIN := .venv/bin
INSTALLED := .venv/installed
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
# uv unpacks the wheels in parallel. It reads none of pip's settings, so it is given pip's index, and pip is the fallback.
PIP_INDEX := $${PIP_INDEX_URL:-$$($(BIN)/pip config get global.index-url 2> /dev/null)}
UV_INSTALL := index_url="$(PIP_INDEX)"; $(BIN)/uv pip install --quiet --python .venv $${index_url:+--default-index "$$index_url"}
# One thread per worker, since the workers already fill the cores. An idle worker takes tests from a busy one.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist worksteal

define MISSING_PYTHON_MESSAGE
$(PYTHON) was not found. stratadet needs Python $(PYTHON_VERSION). To install it with uv, run:

    python3 -m pip install uv      # or see https://docs.astral.sh/uv/getting-started/installation/
    uv python install $(PYTHON_VERSION)
    make setup PYTHON="$$(uv python find $(PYTHON_VERSION))"

If you already have Python $(PYTHON_VERSION), for example from conda, run: make setup PYTHON=/path/to/python
endef
export MISSING_PYTHON_MESSAGE

.PHONY: setup demo docs lint typecheck pytest check test

setup: $(INSTALLED)

# Compiling only the modules that are imported is far quicker than compiling all, as long as Python may cache them.
unexport PYTHONDONTWRITEBYTECODE
$(INSTALLED): pyproject.toml requirements.txt requirements-no-deps.txt
	@test -x $(BIN)/python || command -v "$(PYTHON)" > /dev/null || { echo "$$MISSING_PYTHON_MESSAGE" >&2; exit 1; }
	test -x $(BIN)/python || "$(PYTHON)" -m venv .venv
	$(PIP_INSTALL) uv
	$(UV_INSTALL) -r requirements.txt || $(PIP_INSTALL) -r requirements.txt
	$(PIP_INSTALL) --no-deps -r requirements-no-deps.txt
	touch $@

demo: setup
	mkdir -p runs
	out=$$(mktemp -d runs/demo-XXXX) && \
	$(BIN)/python -m detection synthetic --out $$out/synthetic && \
	$(BIN)/python -m detection split $$out/synthetic --out $$out/split && \
	$(BIN)/python train.py $$out/synthetic --config demo --split $$out/split/split.json --out $$out/run && \
	$(BIN)/python evaluate.py $$out/synthetic --checkpoint $$out/run/best.pt

docs: setup
	$(BIN)/python -c 'from detection.cli.options import format_options_page; print(format_options_page())' > docs/options.md

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: setup
	$(BIN)/ty check --python .venv
	$(BIN)/mypy

pytest: setup
	$(PYTEST)

check: lint
	$(PYTEST) -m 'not (slow or network or data or gpu)'

# The type checks run while pytest starts and collects.
test: lint
	$(MAKE) --no-print-directory --jobs 2 typecheck pytest
