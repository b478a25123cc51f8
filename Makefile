PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# settings.ini gives ranges, for users. Every target here installs the exact versions in constraints.txt, so that a new
# release of a dependency cannot break a checkout. `make pins` moves them to the newest; commit that once the tests pass.
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4

# Only the modules that are used get compiled, on their first import. That must be kept, or every process pays again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-source test-running test-all test-oldest gpu-check wheels export docs bench pins

# Train on the built-in chorales and write a composition to runs/music.
demo: $(VENV)/.installed
	$(BIN)/fastbunch train music

test test-all test-oldest gpu-check: export FASTBUNCH_CACHE := $(CURDIR)/.cache
test: export PYTHONPATH := $(CURDIR)/tests/startup
test: $(VENV)/.installed-dev
	@$(MAKE) --no-print-directory --jobs 2 test-running test-source

# These two run side by side. The notebooks come before pytest, which then finds most kernels compiled.
test-source:
	$(BIN)/python tests/check_export.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-running:
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test nbs/api
	$(PYTEST) -m "not whole"

# Also the tutorials in a Jupyter kernel, the manual's examples, a cluster, and installed copies of the package.
test-all: test
	$(PYTEST) -m whole

# The tests with the oldest version of each dependency that settings.ini allows. Unless told, uv takes a newer torch.
test-oldest: $(VENV)/.installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/oldest
	$(BIN)/uv pip install --python build/oldest --resolution lowest-direct --editable ".[dev]" \
		torch==$$(sed -n 's/^ *torch>=//p' settings.ini)
	OMP_NUM_THREADS=1 build/oldest/bin/pytest --numprocesses logical --maxprocesses 4 -m "not whole"

# The tests that need a GPU, then a short training of each pipeline. It downloads nothing: without the environment of
# `make test`, it runs on this machine's own Python and torch, and installs what `make wheels` gathered into build/.
DEVICE ?= cuda
WHEELS := build/wheels
HAS_VENV := $(wildcard $(VENV)/.installed-dev)
CHECK := HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR)/lib$(if $(HAS_VENV), $(BIN)/python,:$(CURDIR)/build/site $(PYTHON))
# Other files import what a compute node lacks.
CUDA_TESTS = $(shell grep -rl --include 'test_*.py' 'mark\.cuda' tests)

gpu-check: $(if $(HAS_VENV),,build/site)
	@env $(CHECK) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	OMP_NUM_THREADS=1 timeout 270 env $(CHECK) -m pytest -q -m cuda --continue-on-collection-errors \
		--numprocesses $(if $(filter cpu,$(DEVICE)),0,4) $(CUDA_TESTS); \
		tests=$$?; timeout 180 env $(CHECK) -m benchmarks.gpu --device $(DEVICE) && exit $$tests

build/site: $(wildcard $(WHEELS)/*.whl)
	@test -n "$^" || { echo "Run 'make wheels' where there is a network, and bring $(WHEELS) here" >&2; exit 1; }
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --target $@ $(WHEELS)/*.whl

# For an x86-64 Linux machine with this version of Python.
NODE_PYTHON ?= 3.12
wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $(WHEELS) --python-version $(NODE_PYTHON) \
		$(foreach glibc,2014 _2_17 _2_24 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) \
		--constraint constraints.txt --requirement wheels.txt
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) .
	@du -sh $(WHEELS)

# Format and clean the notebooks, then write lib/ from them.
export: $(VENV)/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Build the site into _docs/, and check its links. Without Quarto, nbdev would try to install it as root.
docs: $(VENV)/.installed-dev
	@command -v quarto >/dev/null || { echo "Quarto is needed: see docs/contributing.md" >&2; exit 1; }
	$(BIN)/nbdev-proc-nbs --n-workers 0  # A worker would import torch again for each notebook
	$(BIN)/nbdev-docs --n-workers 0
	$(BIN)/python tests/check_site.py

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(NAME)

pins:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/python -m pip install --no-compile ".[dev,bench,dask,s3]"
	build/pins/bin/python -m pip freeze --exclude fastbunch > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: settings.ini setup.py constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: settings.ini setup.py constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
