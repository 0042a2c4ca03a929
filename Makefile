# An interpreter or a version request for uv, as in `make test PYTHON=3.15 VENV=.venv-3.15`.
PYTHON ?= >=3.14
VENV ?= .venv
SOURCE ?= .
BIN := $(VENV)/bin
UV := .venv-uv/bin/uv
# uv's own certificate store lacks those of institutional proxies.
export UV_SYSTEM_CERTS ?= 1

.PHONY: demo test lint docs contracts wheel benchmark constraints

demo: $(VENV)/.gpuvae
	$(BIN)/gpuvae demo --out runs/demo

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/contracts

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs docs/_build

wheel: $(UV)
	UV=$(abspath $(UV)) PYTHON='$(PYTHON)' tests/installed.sh $(SOURCE)

contracts: .venv-rapids/.installed
	.venv-rapids/bin/python -c "import cudf, cuml, cupy"
	.venv-rapids/bin/pytest --noconftest tests/contracts

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks

constraints: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-annotate pyproject.toml \
	  --extra benchmarks --extra docs --extra lint --extra test \
	  --custom-compile-command "make constraints" --output-file constraints.txt

$(UV):
	@echo "Installing the uv package installer into .venv-uv"
	@python3 -m venv .venv-uv
	@.venv-uv/bin/python -m pip install --quiet uv

$(VENV)/.gpuvae: pyproject.toml constraints.txt | $(UV)
	@echo "Installing gpuvae into $(VENV). The first time, torch is a download of about 3 GB."
	@$(UV) venv --clear --seed --python '$(PYTHON)' $(VENV)
	@$(UV) pip install --python $(VENV) --compile-bytecode --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.benchmarks: $(VENV)/.%: $(VENV)/.gpuvae
	@echo "Installing the '$*' extra into $(VENV)"
	@$(UV) pip install --python $(VENV) --compile-bytecode --constraint constraints.txt --editable ".[$*]"
	@touch $@

# RAPIDS requires Python 3.14 and older versions of numpy, pandas and torch, so it has a separate
# environment without constraints.txt.
.venv-rapids/.installed: pyproject.toml | $(UV)
	@echo "Installing gpuvae with RAPIDS into .venv-rapids. RAPIDS takes 4 GB."
	@$(UV) venv --clear --python $(shell cat .python-version) .venv-rapids
	@$(UV) pip install --python .venv-rapids --compile-bytecode pytest --editable ".[rapids]"
	@touch $@
