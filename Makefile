PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= In one sentence, why is the sky blue?
# So small a model rambles with fewer bits, or at a higher temperature.
BITS ?= 8.5
OPTIONS ?= --temperature 0.3 --max-tokens 512

BIN := .venv/bin
PRODUCT := .venv/.product-installed
DEV := .venv/.dev-installed
TOOLS := .tools/.installed
KOMPUTE := .venv-kompute
RAY := .venv-ray
WITH_LOADER := LD_LIBRARY_PATH="$(CURDIR)/.tools/loader$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"

.PHONY: run test lint shaders baseline wheel-check kompute-test ray-test

# Through the environment, and unexpanded, a prompt may hold quotes and dollar signs.
unexport PROMPT
run: export VKQ_PROMPT := $(value PROMPT)
run: $(PRODUCT)
	$(BIN)/vkq run "$(MODEL)" "$$VKQ_PROMPT" --bits $(BITS) $(OPTIONS)

test: $(DEV) $(TOOLS)
	$(WITH_LOADER) $(BIN)/python -m pytest -n logical --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(DEV) $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python scripts/build_shaders.py --check

shaders: $(DEV) $(TOOLS)
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python scripts/build_shaders.py

baseline: $(DEV) $(TOOLS)
	$(WITH_LOADER) $(BIN)/python tests/support/task_dump.py build/tasks

wheel-check: $(DEV) $(TOOLS)
	$(WITH_LOADER) $(BIN)/python scripts/check_wheel.py

# These unpack what they need from Debian into build/.
.PHONY: vendors metal-check windows-check aarch64-check
vendors: $(DEV)
	$(BIN)/python scripts/check_vendors.py $(ARGS)

metal-check: $(DEV)
	$(BIN)/python scripts/check_metal.py

windows-check aarch64-check: %-check: $(DEV)
	$(BIN)/python scripts/check_platform.py $*

kompute-test: $(KOMPUTE)/.installed $(TOOLS)
	$(WITH_LOADER) VKQ_TEST_BACKENDS=kompute,numpy $(KOMPUTE)/bin/python -m pytest \
		tests/backends/test_conformance.py tests/backends/test_ops.py

# Kompute has its own environment, as `kp` holds NumPy below 2. See docs/guides/backends.md.
$(KOMPUTE)/.installed: pyproject.toml
	$(PYTHON) -m venv $(KOMPUTE)
	VIRTUAL_ENV="$(CURDIR)/$(KOMPUTE)" CMAKE_TOOLCHAIN_FILE="$(CURDIR)/scripts/kompute.cmake" \
		$(KOMPUTE)/bin/pip install --quiet --editable ".[kompute]" hypothesis pytest
	@touch $@

# Ray looks for outside addresses as it starts, so it gets a network that has only loopback.
ray-test: $(RAY)/.installed $(TOOLS)
	$(WITH_LOADER) unshare --map-root-user --net sh -c \
		'ip link set lo up && $(RAY)/bin/python -m pytest tests/server/on_ray.py'

$(RAY)/.installed: pyproject.toml
	$(PYTHON) -m venv $(RAY)
	$(RAY)/bin/pip install --quiet --editable ".[ray]" hypothesis openai psutil pytest
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "vkq needs Python 3.10 or later: name one with make PYTHON=..." >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		{ echo "Python's venv module is missing: sudo apt install python3-venv" >&2; exit 1; }
	$(PYTHON) -m venv .venv

$(PRODUCT): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# torch goes first, so that nothing else chooses its version.
$(DEV): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@ $(PRODUCT)

$(TOOLS): scripts/install_tools.py | $(DEV)
	$(BIN)/python scripts/install_tools.py
	@touch $@
