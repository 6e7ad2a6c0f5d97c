PYTHON ?= python3
BIN := .venv/bin
# tests/conftest.py puts the files in order.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
PLATFORM ?= x86_64-manylinux_2_28

.PHONY: test pytest quick demo lint format resolve

# Side by side, since mypy alone would leave a core idle while it fills its cache.
test: .venv/.dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: .venv/.dev
	$(PYTEST)

quick: lint
	$(PYTEST) -m 'not cluster and not slow'

demo: .venv/.run
	$(BIN)/board-loader demo

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Checks that the pins can be installed on other machines. Unlike pip, uv can resolve for a Python
# and a platform that are not at hand. It fetches only metadata, and ignores pip's local wheels.
resolve: $(BIN)/uv
	for version in 3.11 3.12 3.13; do \
		echo "Resolving for Python $$version on $(PLATFORM)"; \
		$(BIN)/uv pip compile pyproject.toml --extra dev --constraints constraints.txt \
			--python $(BIN)/python --python-version $$version --python-platform $(PLATFORM) \
			--only-binary :all: --quiet > /dev/null || exit 1; \
	done

$(BIN)/uv: constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.run
