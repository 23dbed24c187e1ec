# Every target sets up what it needs.
PYTHON ?= python3
BIN := .venv/bin
FRONT_ENDS := extensions/viewer extensions/jupyterlab
# The tests in a browser wait on clocks, so they run apart from these, one at a time.
QUICK := --ignore=tests/browser --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: lab test test-models test-oldest lint bench pictures viewer extension system

lab: .venv/product
	$(BIN)/workbench lab $(ARGS)

test: lint system
	npm --prefix extensions/viewer test
	$(BIN)/pytest $(QUICK)
	$(BIN)/pytest tests/browser

test-oldest: .venv/oldest/installed
	.venv/oldest/bin/pytest $(QUICK)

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

# An editable install holds copies of the JupyterLab extension, the viewer that it loads, and nbconvert's template.
INSTALLED := pyproject.toml extensions/jupyterlab/labextension/sources.sha256 workbench/views/static/viewer.js \
	$(wildcard extensions/nbconvert/*)

.venv/product: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --editable ".[onnxruntime]"
	touch $@

.venv/dev: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The oldest versions that pyproject.toml allows, in an environment of their own.
.venv/oldest/installed: $(INSTALLED) | $(BIN)/pip
	$(PYTHON) -m venv --clear .venv/oldest
	$(BIN)/python scripts/lower_bounds.py product dask onnxruntime > .venv/oldest/bounds.txt
	.venv/oldest/bin/pip install --quiet --requirement .venv/oldest/bounds.txt --editable ".[dev]"
	touch $@

# The version of PyTorch is fixed at its lower bound, since it is the oracle and its exporter writes the test models.
.venv/models: .venv/dev
	$(BIN)/python scripts/lower_bounds.py torch > .venv/torch.txt
	$(BIN)/pip install --quiet --requirement .venv/torch.txt transformers onnxruntime-genai==0.18.0 onnxslim openvino aidge-core aidge-onnx aidge-backend-cpu
	touch $@

%/node_modules: %/package.json | system
	npm --prefix $* install --no-audit --no-fund
	touch $@
