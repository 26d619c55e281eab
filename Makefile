# Each target makes its own virtual environment. Pass options on with ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
WINDOWS = $(abspath $(VENV))/windows
WINDOWS_PYTHON = 3.12

.PHONY: help demo test test-windows lint format docs bench chaos install

help:
	@echo "make demo     the example site, its worker and the dashboard, on localhost"
	@echo "make test     the suite, on every database that is installed"
	@echo "make test-windows   a smoke test of the worker under Wine; needs wine and micromamba"
	@echo "make lint     ruff and mypy"
	@echo "make format   let ruff fix what it can"
	@echo "make docs     the manual as a site in site/, with its links checked"
	@echo "make bench    the benchmarks"
	@echo "make chaos    100,000 tasks under kills, outages and a failover, then an audit"

demo: $(VENV)/.demo-installed
	@exec $(BIN)/python manage.py demo $(ARGS)

test: install
	@exec $(BIN)/python -m tests $(ARGS)

# Python under Wine needs pipes for its standard streams, and a pipe would hide its exit status.
test-windows: $(WINDOWS)/.installed
	@WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all PYTHONPATH=Z:$(WINDOWS)/site \
		bash -o pipefail -c ': | wine $(WINDOWS)/python/python.exe -m tests.windows 2>&1 | cat'

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: $(VENV)/.docs-installed
	$(BIN)/mkdocs build $(ARGS)

bench: install
	@exec $(BIN)/python -m benchmarks $(ARGS)

chaos: install
	@exec $(BIN)/python -m tests.chaos $(ARGS)

install: $(VENV)/.dev-installed
	@$(BIN)/python -c 'import MySQLdb' 2>/dev/null \
		|| $(INSTALL) --group mysql >$(VENV)/mysqlclient.log 2>&1 \
		|| echo "Going on without mysqlclient, which did not build: see $(VENV)/mysqlclient.log."

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "Python 3.11 or newer is needed. Name one: make PYTHON=python3.13 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	@touch $@

$(VENV)/.demo-installed: $(VENV)/.created pyproject.toml
	$(INSTALL) --editable '.[api,postgres]' --group example
	@touch $@

$(VENV)/.dev-installed: $(VENV)/.created pyproject.toml
	$(INSTALL) --editable '.[api,celery,otel,postgres,prometheus]' --group dev
	@touch $@

$(VENV)/.docs-installed: $(VENV)/.created pyproject.toml
	$(INSTALL) --group docs
	@touch $@

$(WINDOWS)/.installed: $(VENV)/.created pyproject.toml
	rm -rf $(WINDOWS)
	$(INSTALL) uv
	CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix $(WINDOWS)/python \
		--platform win-64 --channel conda-forge python=$(WINDOWS_PYTHON)
	$(BIN)/uv pip install --quiet --target $(WINDOWS)/site --requirements pyproject.toml \
		--python-platform windows --python-version $(WINDOWS_PYTHON)
	@touch $@
