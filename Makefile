PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --no-compile --editable

# Only the modules that are used get compiled, on their first import. That must be kept, or every process pays again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test export bench

# Train on the built-in chorales and write a composition to runs/music.
demo: $(VENV)/.installed
	$(BIN)/fastbunch train music

test: export FASTBUNCH_CACHE := $(CURDIR)/.cache
test: $(VENV)/.installed-dev
	$(BIN)/python tests/check_export.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4

# Format and clean the notebooks, then write lib/ from them.
export: $(VENV)/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(NAME)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: settings.ini setup.py | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: settings.ini setup.py | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
