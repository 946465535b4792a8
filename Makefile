PYTHON ?= python3
# NVRTC's wheels are for Linux and Windows; elsewhere the demo only simulates.
DEMO_EXTRAS := $(if $(filter Linux,$(shell uname -s)),[cu13])
OLDEST = $$($(PYTHON) -m tests.lower_bounds $(1))
COMPILER_TESTS := tests/emit/test_nvrtc.py tests/runtime/driver/test_driver.py \
	tests/runtime/driver/test_streams.py tests/test_versions.py
QUICK_TESTS := $(COMPILER_TESTS) tests/cli tests/tensor tests/pytorch tests/layout/test_symbolic.py \
	tests/runtime/test_calls.py tests/runtime/test_exchange.py tests/runtime/driver/test_memory.py \
	tests/testing/test_strategies.py tests/viz/test_explore.py tests/viz/test_figure.py \
	tests/emit/test_nvdisasm.py tests/test_examples.py

.PHONY: demo test test-full test-oldest

demo: .venv-demo/installed
	.venv-demo/bin/python -m cute_py gemm

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest -q -n auto

test-full: test test-oldest .venv/installed-full
	.venv/bin/pytest -q -n auto -m slow

# The stated lower bounds: all of them with CUDA 12, and then those of CUDA 13.
test-oldest: .venv-oldest/installed .venv-oldest-cu13/installed
	.venv-oldest/bin/python -m cute_py gemm
	.venv-oldest/bin/pytest -q -n auto $(QUICK_TESTS)
	.venv-oldest/bin/pytest -q -n auto -m slow tests/pytorch
	.venv-oldest-cu13/bin/python -m cute_py gemm
	.venv-oldest-cu13/bin/pytest -q -n auto $(COMPILER_TESTS)

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable ".$(DEMO_EXTRAS)"
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@

.venv/installed-full: .venv/installed
	.venv/bin/pip install --quiet --editable ".[dev-full]"
	touch $@

# torch pins an older NVRTC, so it comes first and alone, and pip warns when that is replaced.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet $(call OLDEST,torch)
	.venv-oldest/bin/pip install --quiet pytest pytest-xdist --editable . \
		$(call OLDEST,cu12 png sass testing widgets)
	touch $@

.venv-oldest-cu13/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest-cu13
	.venv-oldest-cu13/bin/pip install --quiet pytest pytest-xdist --editable . $(call OLDEST,cu13)
	touch $@
