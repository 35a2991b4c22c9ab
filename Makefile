PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
DRIVER := mesa-vulkan-drivers libvulkan1
HAS_ADAPTER := $(BIN)/python -c "from qdq_ep.gpu.adapters import list_adapters; exit(not list_adapters())"
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq

.PHONY: demo test lint setup

demo: setup
	$(BIN)/qdq-ep demo

test: setup
	$(BIN)/pytest -q -n auto --dist loadgroup $(TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed
	@$(HAS_ADAPTER) || { command -v apt-get >/dev/null && $(APT) update && $(APT) install -y $(DRIVER) && $(HAS_ADAPTER); } || { \
	  echo "No WebGPU adapter. Install your GPU's Vulkan driver, or Mesa's software one (Debian: $(DRIVER))." >&2; exit 1; }

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev,dawn]'
	touch $@
