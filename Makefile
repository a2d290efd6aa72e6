PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
export PATH := $(abspath $(VENV))/bin:$(PATH)

PY := $(VENV)/bin/python
WHEEL := $(abspath $(BUILD))/wheel-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
WITH_TOOLS = PATH="$(WHEEL)/tools/bin:$$PATH"
CPP_FILES = $(shell find src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# $(call compile,folder,CMake options) builds the package in place.
compile = MTC_LOADER_BUILD_DIR=$(BUILD)/$(1) CMAKE_ARGS="$(2) $(CMAKE_ARGS)" \
	$(PY) -m pip install --no-build-isolation --no-deps --editable .

.PHONY: demo build test lint format sanitize wheel test-wheel check-aarch64 release-check

demo: build
	$(PY) examples/train_detector.py

build: $(VENV)/demo.installed
	$(call compile,extension,-DMTC_TESTS=OFF)

test: $(VENV)/test.installed
	$(call compile,extension,-DMTC_TESTS=ON)
	ctest --test-dir $(BUILD)/extension --output-on-failure
	$(PY) -m pytest --numprocesses 2 --dist worksteal

# Follows `make test`, whose compile commands clang-tidy reads.
lint: $(VENV)/lint.installed
	ruff format --check .
	ruff check .
	mypy
	clang-format --dry-run --Werror $(CPP_FILES)
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | \
		xargs -P "$$(nproc)" -n 1 clang-tidy --quiet -p $(BUILD)/extension

format: $(VENV)/lint.installed
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CPP_FILES)

sanitize: sanitize-thread sanitize-address

sanitize-address: CHECKS = -DMTC_SANITIZE=address,undefined
sanitize-thread: CHECKS = -DMTC_SANITIZE=thread -DMTC_TBB_ROOT=$(abspath $(BUILD)/tbb)
sanitize-thread: $(BUILD)/tbb/lib/libtbb.so.12
sanitize-%: $(VENV)/demo.installed
	MTC_LOADER_BUILD_DIR=$(BUILD)/$* \
		CMAKE_ARGS="-DMTC_EXTENSION=OFF -DMTC_TESTS=ON $(CHECKS) $(CMAKE_ARGS)" \
		$(PY) setup.py --quiet build_ext --build-lib $(BUILD)/$*/lib
	ctest --test-dir $(BUILD)/$* --output-on-failure

$(BUILD)/tbb/lib/libtbb.so.12: | $(VENV)/demo.installed
	.ci/instrumented-tbb $(BUILD)/tbb

# One wheel for $(PYTHON), with the variants that VARIANTS names, or else all.
wheel: $(WHEEL)/tools/installed
	set -f; $(WITH_TOOLS) python tools/build_wheel.py --build $(WHEEL) $(VARIANTS)

# Follows `make wheel`, and puts its result in the place of the editable install.
test-wheel: $(VENV)/test.installed
	$(PY) -m pip uninstall --quiet --yes mtc_loader
	$(PY) -m pip install --no-index --find-links dist mtc_loader
	tools/test-installed $(VENV) $(TESTS)

check-aarch64: $(WHEEL)/tools/installed
	$(WITH_TOOLS) tools/check-aarch64 $(BUILD)/aarch64

$(WHEEL)/tools/installed: requirements/wheel.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

release-check:
	$(PYTHON) .ci/release_check.py

$(PY):
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: requirements/*.txt | $(PY)
	$(PY) -m pip install --quiet --requirement requirements/$*.txt
	touch $@
