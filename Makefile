PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
export PATH := $(abspath $(VENV))/bin:$(PATH)

PY := $(VENV)/bin/python
CPP_FILES = $(shell find src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# $(call compile,folder,CMake options) builds the package in place.
compile = MTC_LOADER_BUILD_DIR=$(BUILD)/$(1) CMAKE_ARGS="$(2) $(CMAKE_ARGS)" \
	$(PY) -m pip install --no-build-isolation --no-deps --editable .

.PHONY: demo build test lint format sanitize release-check

demo: build
	$(PY) examples/train_detector.py

build: $(VENV)/demo.installed
	$(call compile,extension,-DMTC_TESTS=OFF)

test: $(VENV)/test.installed
	$(call compile,extension,-DMTC_TESTS=ON)
	ctest --test-dir $(BUILD)/extension --output-on-failure
	$(PY) -m pytest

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

release-check:
	$(PYTHON) .ci/release_check.py

$(PY):
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: requirements/*.txt | $(PY)
	$(PY) -m pip install --quiet --requirement requirements/$*.txt
	touch $@
