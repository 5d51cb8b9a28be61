PYTHON ?= python3
PYTEST_ARGS ?=
SOAK_SECONDS ?= 600
PYTEST := .venv/bin/pytest --numprocesses auto --dist worksteal

# Without Node.js 26 or later, the tests that need it are skipped.
HAS_NODE := $(shell node -p 'parseInt(process.versions.node) >= 26' 2>/dev/null)
NPM_PACKAGES := $(if $(filter true,$(HAS_NODE)),tests/interop/node_modules/.installed)

.PHONY: demo test test-unit lint docs bench soak

demo: .venv/.installed
	.venv/bin/mcpguard demo

test: .venv/.dev-installed .venv-legacy/.installed .venv-frameworks/.installed $(NPM_PACKAGES)
	$(PYTEST) $(PYTEST_ARGS)

test-unit: .venv/.dev-installed
	$(PYTEST) -m 'not integration' $(PYTEST_ARGS)

lint: .venv/.dev-installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/.docs-installed
	.venv/bin/python -m zensical build --strict --clean

bench: .venv/.bench-installed $(NPM_PACKAGES)
	.venv/bin/python -m benchmarks

soak: .venv/.dev-installed $(NPM_PACKAGES)
	SOAK_SECONDS=$(SOAK_SECONDS) .venv/bin/pytest tests/soak -k redis --no-skips $(PYTEST_ARGS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.[all]'
	touch $@

.venv/.dev-installed: .venv/.installed
	.venv/bin/pip install --quiet --disable-pip-version-check --group dev
	touch $@

.venv/.docs-installed: .venv/.dev-installed
	.venv/bin/pip install --quiet --disable-pip-version-check --group docs
	touch $@

.venv/.bench-installed: .venv/.dev-installed
	.venv/bin/pip install --quiet --disable-pip-version-check --group bench
	touch $@

.venv-legacy/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-legacy
	.venv-legacy/bin/pip install --quiet --disable-pip-version-check --editable . 'mcp<2' fastapi-mcp uvicorn
	touch $@

.venv-frameworks/.installed: .venv/.dev-installed
	$(PYTHON) -m venv .venv-frameworks
	.venv/bin/uv pip install --quiet --python .venv-frameworks --editable . uvicorn --group frameworks
	touch $@

tests/interop/node_modules/.installed: tests/interop/package.json
	cd tests/interop && npm install --no-package-lock --no-audit --no-fund
	touch $@
