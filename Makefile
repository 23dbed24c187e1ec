# Every target sets up what it needs.
PYTHON ?= python3
BIN := .venv/bin
FRONT_ENDS := extensions/viewer extensions/jupyterlab

.PHONY: lab test test-models lint bench pictures viewer extension system

lab: .venv/product
	$(BIN)/workbench lab $(ARGS)

test: lint system
	$(BIN)/pytest

test-models: .venv/models system
	$(BIN)/pytest -m models

lint: .venv/dev $(FRONT_ENDS:%=%/node_modules)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	for folder in $(FRONT_ENDS); do npm --prefix $$folder run check || exit; done

bench: .venv/models system
	$(BIN)/pip install --quiet netron
	$(BIN)/python -m benchmarks $(ARGS)

pictures: .venv/models system
	$(BIN)/python -m scripts.pictures

viewer: extensions/viewer/node_modules
	npm --prefix extensions/viewer run build

extension: .venv/dev extensions/jupyterlab/node_modules
	PATH="$(CURDIR)/$(BIN):$$PATH" npm --prefix extensions/jupyterlab run build
	$(BIN)/pip install --quiet --no-deps --editable .

system:
	@scripts/system-packages.sh

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# An editable install holds a copy of the JupyterLab extension.
INSTALLED := pyproject.toml extensions/jupyterlab/labextension/sources.sha256

.venv/product: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --editable ".[onnxruntime]"
	touch $@

.venv/dev: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The version of PyTorch is fixed, since it is the oracle and its exporter writes the test models.
.venv/models: .venv/dev
	$(BIN)/pip install --quiet torch==2.13.0 onnxscript transformers
	touch $@

%/node_modules: %/package.json | system
	npm --prefix $* install --no-audit --no-fund
	touch $@
