PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
REFERENCE := .venv-reference
KSERVE := .venv-kserve
TOOLS := .tools
PEERS := $(foreach peer,mosec litserve mlserver ctranslate2 genai,.venv-peers/$(peer)/.installed)
PADDLE_CLIENT := $(TOOLS)/paddle-client
EXPORTS := .exports
EXPORTERS := $(TOOLS)/exporters/installed
LOCK := requirements/dev.txt
PROTOS := $(shell find protos -name '*.proto')
PROTOC = $(BIN)/python -m grpc_tools.protoc -I protos \
	--plugin=$(BIN)/protoc-gen-mypy --plugin=$(BIN)/protoc-gen-mypy_grpc \
	$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(1)) $(PROTOS)

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of Python processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-real soak bench lint format protos lock

serve: $(VENV)/.serve
	@exec $(BIN)/opserve serve $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -m "not real" --numprocesses 4 --dist loadgroup $(ARGS)

test-real: $(TOOLS)/.redis
test-real: $(VENV)/.dev $(REFERENCE)/.installed $(TOOLS)/.installed $(PADDLE_CLIENT)/.installed $(TOOLS)/.grpc-cpp
test-real: $(KSERVE)/.installed $(TOOLS)/.extras
	$(BIN)/pytest -m real $(ARGS)

include $(wildcard tests/real/*.mk)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: $(addprefix $(EXPORTS)/,t5-small t5-small-int8 t5-small-ctranslate2 smollm2 smollm2-int4)
bench: $(VENV)/.dev $(PEERS) $(TOOLS)/.wrk
	$(BIN)/python -m benchmarks.bench $(ARGS)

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

$(VENV)/.serve: pyproject.toml $(LOCK)
	@echo "Installing opserve into $(VENV)"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.serve
	$(BIN)/pip install --quiet --constraint $(LOCK) uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement $(LOCK)
	@touch $@

# A link to the environment that `opserve convert` makes, which has torch and transformers.
$(EXPORTERS): $(wildcard server/opserve_server/conversion/requirements/*.txt) | $(VENV)/.dev
	@mkdir -p $(TOOLS)
	folder=$$($(BIN)/python -c 'from opserve_server.conversion.environment import exporters; print(exporters().folder)') && \
		ln -sfn "$$folder" $(@D)
	@touch $@

# The libraries that give the real-model tests their expected values: those, and a few more on top.
$(REFERENCE)/.installed: requirements/reference.txt $(EXPORTERS)
	$(BIN)/python -m venv --clear $(REFERENCE)
	realpath $(TOOLS)/exporters/lib/*/site-packages > $$(echo $(REFERENCE)/lib/*/site-packages)/exporters.pth
	$(REFERENCE)/bin/pip install --quiet --requirement $<
	@touch $@

# KServe's client, which cannot share a process with Triton's and needs older libraries.
$(KSERVE)/.installed: requirements/kserve.txt
	$(PYTHON) -m venv $(KSERVE)
	$(KSERVE)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

# opserve with its extras, whose Paddle converter differs on each Python, and a Paddle to export old models with.
$(TOOLS)/.extras: pyproject.toml requirements/paddle.txt requirements/paddle-2.txt | $(VENV)/.dev $(TOOLS)/.installed
	$(BIN)/uv venv --quiet --clear --python 3.11 $(TOOLS)/paddle-2
	$(BIN)/uv venv --quiet --clear --python 3.11 $(TOOLS)/extras-3.11
	$(BIN)/uv venv --quiet --clear --python $(TOOLS)/3.12/bin/python $(TOOLS)/extras-3.12
	$(BIN)/uv pip install --quiet --python $(TOOLS)/paddle-2 --requirement requirements/paddle-2.txt
	for minor in 3.11 3.12; do $(BIN)/uv pip install --quiet --python $(TOOLS)/extras-$$minor \
		--constraint $(LOCK) --constraint requirements/paddle.txt --editable '.[mpi,paddle,ray,redis]' || exit; done
	@touch $@

# Programs that the real tests run, from conda-forge.
$(TOOLS)/.installed:
	micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(TOOLS)/3.12 python=3.12 grpcurl
	micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(TOOLS)/3.13 python=3.13
	@touch $@

# The servers that the benchmark compares us with, each in an environment of its own.
.venv-peers/%/.installed: requirements/peers/%.txt requirements/peers/common.txt | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirement $<
	@touch $@

# Paddle Serving's own clients. They need Python 3.9, OpenSSL 1.0 under CentOS's names, and a function that glibc dropped.
$(PADDLE_CLIENT)/.installed: requirements/paddle-client.txt tests/real/paddle_client/dl_sym.c
	micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(PADDLE_CLIENT) python=3.9 pip 'setuptools<81'
	micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(TOOLS)/openssl-1.0 openssl=1.0.2u
	$(PADDLE_CLIENT)/bin/pip install --quiet --no-deps --requirement $<
	for name in ssl crypto; do ln -sf ../../openssl-1.0/lib/lib$$name.so.1.0.0 $(PADDLE_CLIENT)/lib/lib$$name.so.10; done
	$(CC) -shared -fPIC -Wl,--version-script=tests/real/paddle_client/dl_sym.map \
		-o $(PADDLE_CLIENT)/lib/dl_sym.so tests/real/paddle_client/dl_sym.c
	@touch $@

# Debian's gRPC, for the C++ example.
$(TOOLS)/.grpc-cpp:
	command -v grpc_cpp_plugin && pkg-config --exists grpc++ || $(if $(filter 0,$(shell id -u)),,sudo) sh -c \
		'apt-get update -qq && apt-get install -qq --no-install-recommends g++ pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc'
	@mkdir -p $(TOOLS) && touch $@

$(EXPORTS)/t5-small-ctranslate2: .venv-peers/ctranslate2/.installed $(EXPORTERS)
	PYTHONPATH=$(TOOLS)/exporters/optimum:$$(echo $(<D)/lib/*/site-packages) $(TOOLS)/exporters/bin/python \
		-m ctranslate2.converters.transformers --model google-t5/t5-small --output_dir $@ --force

$(TOOLS)/.redis: PROGRAM := redis-server
$(TOOLS)/.wrk: PROGRAM := wrk
$(TOOLS)/.redis $(TOOLS)/.wrk:
	command -v $(PROGRAM) || $(if $(filter 0,$(shell id -u)),,sudo) sh -c \
		'apt-get update -qq && apt-get install -qq --no-install-recommends $(PROGRAM)'
	@mkdir -p $(TOOLS) && touch $@
