PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev
# With an NVIDIA driver, JAX gets its CUDA plugin. torch's usual build for Linux needs none.
ifneq ($(shell command -v nvidia-smi),)
EXTRAS := dev,cuda
endif
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: run test lint results install

run: install
	$(BIN)/ibpbench sweep --device auto

# The tests start dozens of processes, which share the compiled sources.
test: install
	$(BIN)/python -m compileall -q backends datasets suite
	$(BIN)/pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

results: install
	$(BIN)/python -m results

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
