PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LOCK := requirements/dev.txt
PROTOS := $(shell find protos -name '*.proto')
# Only a file that declares a service gets gRPC stubs.
PROTOC = $(BIN)/python -m grpc_tools.protoc -I protos --plugin=$(BIN)/protoc-gen-mypy \
	--python_out=$(1) --mypy_out=$(1) $(PROTOS) && \
	$(BIN)/python -m grpc_tools.protoc -I protos --plugin=$(BIN)/protoc-gen-mypy_grpc \
	--grpc_python_out=$(1) --mypy_grpc_out=$(1) $$(grep -l '^service ' $(PROTOS))

# Has opserve ask for the client by its version, in place of its folder.
PIN_CLIENT := CLIENT_VERSION_SPEC='==$(shell sed -n 's/^version = "\(.*\)"/\1/p' client/pyproject.toml)'

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of Python processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-faults test-real test-release soak soak-fleet bench bench-ray bench-shards lint format protos lock wheels

serve: $(VENV)/.serve
	@exec $(BIN)/opserve serve $(ARGS)

# Each of pytest's processes imports every file that is not ignored, and that takes many seconds.
test: $(VENV)/.dev
	$(BIN)/pytest -m "not (slow or real or release)" --ignore tests/real --ignore tests/faults \
		--numprocesses 4 --dist loadgroup $(ARGS)

test-faults: $(VENV)/.dev
	$(BIN)/pytest -m "slow and not (real or release)" --ignore tests/real --numprocesses 4 --dist loadgroup $(ARGS)

include tests/real/tools.mk benchmarks/tools.mk

# Several jobs share the cores, and torch's threads would spin while they wait for one another.
test-real test-release: export OMP_NUM_THREADS := 1
test-real: $(VENV)/.dev
	$(MAKE) --jobs 3 --output-sync real-tools
	$(BIN)/pytest -m "real and not release" --numprocesses 3 --dist loadgroup $(ARGS)

test-release: $(VENV)/.dev
	$(MAKE) --jobs 3 --output-sync release-tools
	$(BIN)/pytest -m release --numprocesses 3 --dist loadgroup $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

soak-fleet: $(VENV)/.dev $(TOOLS)/.storage
	$(BIN)/python -m benchmarks.fleet_soak $(ARGS)

bench: $(VENV)/.dev bench-tools
	$(BIN)/python -m benchmarks.bench $(ARGS)

bench-ray: $(VENV)/.dev $(TOOLS)/.extras $(TOOLS)/.debian
	$(BIN)/python -m benchmarks.ray_cost --python $(TOOLS)/extras-3.11/bin/python $(ARGS)

bench-shards: $(VENV)/.dev $(TOOLS)/.extras $(TOOLS)/.debian $(EXPORTS)/smollm2
	$(BIN)/python -m benchmarks.shards --python $(TOOLS)/extras-3.11/bin/python $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call PROTOC,$$fresh) && \
	for stub in $$(cd $$fresh && find . -type f); do \
		cmp $$fresh/$$stub protos/$$stub || { echo "Stubs are stale: run make protos"; exit 1; }; \
	done

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

protos: $(VENV)/.dev
	$(call PROTOC,protos)

lock: $(VENV)/.dev
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev --output-file $(LOCK) $(ARGS)

wheels: $(VENV)/.serve
	$(PIN_CLIENT) $(BIN)/pip wheel --quiet --no-deps --wheel-dir dist ./client .

$(VENV)/.serve: pyproject.toml client/pyproject.toml $(LOCK)
	@echo "Installing opserve into $(VENV)"
	$(PYTHON) -m venv $(VENV)
	$(PIN_CLIENT) $(BIN)/pip install --quiet --constraint $(LOCK) --editable ./client --editable '.[audio,structured]'
	@touch $@

$(VENV)/.dev: $(VENV)/.serve
	$(BIN)/pip install --quiet --constraint $(LOCK) uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement $(LOCK)
	@touch $@
