# make run    install into .venv and stream a reply; PROMPT="..." and MODEL=... choose which
# make test   install and run the tests that are not marked slow; TEST_FLAGS go to pytest
# make lint   ruff, mypy, import-linter, and the gRPC stubs against their .proto
# make lock   resolve requirements/{run,test,lint}.txt again; LOCK_FLAGS=--upgrade takes the newest versions
# make sanitize   the C++ kernels' tests under the address and undefined-behaviour sanitizers; needs GCC on Linux

PYTHON ?= python3
VENV ?= .venv
PROMPT = Explain in three sentences why the sky is blue.
MODEL =

BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install -qq --no-compile --disable-pip-version-check
KERNEL_SOURCES := $(shell find unweight infire_jax -name '*.cc' -o -name '*.h')

# pip is told to compile nothing, so Python must keep what it compiles, or every process compiles JAX again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint lock sanitize
.SILENT:

# The prompt travels in the environment, so that neither make nor the shell reads its quotes and dollars.
unexport PROMPT
run: export INFIRE_PROMPT := $(value PROMPT)
run: $(VENV)/.project
	$(BIN)/infire generate --temperature 0 $(if $(MODEL),--model "$(MODEL)") -- "$$INFIRE_PROMPT"

test: $(VENV)/.project $(VENV)/.locked-test
	$(BIN)/python -m pytest -m "not slow" --numprocesses auto --maxprocesses 4 --dist loadfile $(TEST_FLAGS)

lint: $(VENV)/.project $(VENV)/.locked-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_stubs.py --check

# It builds and tests in a copy, so no sanitized library can end up in the ordinary build. Python is not sanitized,
# so the runtime is preloaded, and what Python never frees is no leak. A report ends the process at once, and
# would be lost if pytest captured the file descriptors.
SANITIZED = build/sanitize
KERNEL_TESTS = tests/unweight/cpu tests/unweight/test_backends.py tests/unweight/test_stacks.py \
	tests/unweight/test_derivatives.py tests/infire_jax/kernels/attention/test_kernels.py \
	tests/infire_jax/kernels/test_latent.py tests/infire_jax/kernels/test_repeatable.py tests/unweight/test_scaled.py \
	tests/infire_jax/kernels/delta_net/test_kernels.py tests/infire_jax/kernels/sparse/test_ops.py
sanitize: $(VENV)/.locked-run $(VENV)/.locked-test
	rm -rf $(SANITIZED)
	mkdir -p $(SANITIZED)/source
	tar -c --exclude '*.so' pyproject.toml setup.py README.md LICENSE infire_jax unweight serve sharding \
		| tar -x -C $(SANITIZED)/source
	echo "Building the CPU kernels with sanitizers in $(SANITIZED)" >&2
	INFIRE_SANITIZE=1 $(PIP) --no-deps --target $(SANITIZED)/site $(abspath $(SANITIZED))/source >&2
	cp -R pyproject.toml scripts tests $(SANITIZED)/site
	cd $(SANITIZED)/site && ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 UBSAN_OPTIONS=print_stacktrace=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest --capture sys -m "not pallas and not h100" \
		-k "not [reference and not [gpu-reference" $(TEST_FLAGS) $(KERNEL_TESTS)

# One file serves every Python and platform, through markers. The smaller two take the largest one's versions.
COMPILE = $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-annotate \
	--custom-compile-command "make lock" $(LOCK_FLAGS)
lock: $(VENV)/.created
	$(PIP) uv
	$(COMPILE) --group lint --output-file requirements/lint.txt
	$(COMPILE) --group test --constraint requirements/lint.txt --output-file requirements/test.txt
	$(COMPILE) --constraint requirements/lint.txt --output-file requirements/run.txt

$(VENV)/.created:
	$(PYTHON) -c 'import sys; sys.exit("infire-jax needs Python 3.11 or later; name one with PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/.locked-%: requirements/%.txt $(VENV)/.created
	echo "Installing $< into $(VENV)" >&2
	$(PIP) --no-deps --requirement $< >&2
	touch $@

$(VENV)/.project: $(VENV)/.locked-run pyproject.toml setup.py $(KERNEL_SOURCES)
	echo "Building the CPU kernels" >&2
	$(PIP) --no-deps --editable . >&2
	touch $@
