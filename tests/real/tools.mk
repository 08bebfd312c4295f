# What the real tests need besides the development environment.

TOOLS := .tools
EXPORTS := .exports
REFERENCE := .venv-reference
KSERVE := .venv-kserve
EXPORTERS := $(TOOLS)/exporters/installed
PADDLE_CLIENT := $(TOOLS)/paddle-client
EXPORTED := $(addprefix $(EXPORTS)/,smollm2 sst2 ner resnet)
EXPORTED_FOR_RELEASE := $(addprefix $(EXPORTS)/,t5-small distilgpt2 xlm-roberta smollm2-int4 flan-t5-small ms-marco e5 squad mnli vit resnet18 detr)
CONDA := micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(TOOLS)
# Installs those of the Debian packages $(1) that are missing.
APT = $(if $(filter $(words $(1)),$(shell dpkg-query --show --showformat '$${db:Status-Status}\n' $(1) 2>&1 | grep -cx installed)),true,\
	$(if $(filter 0,$(shell id -u)),,sudo) sh -c 'apt-get update -qq && apt-get install -qq --no-install-recommends $(1)')

.PHONY: real-tools release-tools
real-tools: $(EXPORTERS) $(TOOLS)/.debian $(TOOLS)/.extras $(KSERVE)/.installed $(PADDLE_CLIENT)/.installed
real-tools: $(TOOLS)/lac/.installed
real-tools: $(REFERENCE)/.installed $(EXPORTED) $(TOOLS)/.storage $(TOOLS)/otel-tui/bin/otel-tui
release-tools: real-tools $(TOOLS)/.debian-release $(TOOLS)/.conda-release $(TOOLS)/.azurite $(EXPORTED_FOR_RELEASE)

# A browser for the console, network namespaces, Redis, and gRPC for the C++ example.
$(TOOLS)/.debian:
	$(call APT,chromium iproute2 redis-server g++ pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc)
	@mkdir -p $(TOOLS) && touch $@

# A voice for Whisper to transcribe.
$(TOOLS)/.debian-release: | $(TOOLS)/.debian
	$(call APT,espeak-ng)
	@touch $@

$(TOOLS)/.conda:
	$(CONDA)/3.12 python=3.12 grpcurl
	$(CONDA)/paddle-client python=3.9 pip 'setuptools<81'
	$(CONDA)/openssl-1.0 openssl=1.0.2u
	@touch $@

$(TOOLS)/.conda-release: | $(TOOLS)/.conda
	$(CONDA)/3.13 python=3.13
	$(CONDA)/kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd
	@touch $@

# opserve with its extras, whose Paddle converter differs on each Python, and a Paddle to export old models with.
$(TOOLS)/.extras: pyproject.toml requirements/paddle.txt requirements/paddle-2.txt | $(VENV)/.dev $(TOOLS)/.conda
	$(BIN)/uv venv --quiet --clear --python 3.11 $(TOOLS)/paddle-2
	$(BIN)/uv venv --quiet --clear --python 3.11 $(TOOLS)/extras-3.11
	$(BIN)/uv venv --quiet --clear --python $(TOOLS)/3.12/bin/python $(TOOLS)/extras-3.12
	$(BIN)/uv pip install --quiet --python $(TOOLS)/paddle-2 --requirement requirements/paddle-2.txt
	for minor in 3.11 3.12; do $(PIN_CLIENT) $(BIN)/uv pip install --quiet --python $(TOOLS)/extras-$$minor \
		--constraint $(LOCK) --constraint requirements/paddle.txt --editable ./client \
		--editable '.[mpi,paddle,ray,redis]' || exit; done
	@touch $@

# An S3 server, and opserve with the storage extra.
$(TOOLS)/.storage: pyproject.toml $(LOCK) | $(VENV)/.dev
	$(CONDA)/seaweedfs seaweedfs=4.18
	$(BIN)/uv venv --quiet --clear --python 3.11 $(TOOLS)/storage
	$(PIN_CLIENT) $(BIN)/uv pip install --quiet --python $(TOOLS)/storage --constraint $(LOCK) \
		--editable ./client --editable '.[storage]'
	@touch $@

# A viewer of traces, which takes them with the OpenTelemetry Collector's own receiver.
$(TOOLS)/otel-tui/bin/otel-tui:
	$(CONDA)/otel-tui otel-tui=0.7.1

# Microsoft's emulator of Azure Storage.
$(TOOLS)/.azurite: | $(TOOLS)/.debian
	command -v npm > /dev/null || $(call APT,npm)
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(TOOLS)/azurite azurite@3
	@touch $@

# KServe's client, which cannot share a process with Triton's and needs older libraries.
$(KSERVE)/.installed: requirements/kserve.txt | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(KSERVE)
	$(BIN)/uv pip install --quiet --python $(KSERVE) --requirement $<
	@touch $@

# Paddle Serving's own clients. They need Python 3.9, OpenSSL 1.0 under CentOS's names, and a function that glibc dropped.
$(PADDLE_CLIENT)/.installed: requirements/paddle-client.txt tests/real/paddle_client/dl_sym.c $(TOOLS)/.conda | $(TOOLS)/.debian
	$(PADDLE_CLIENT)/bin/pip install --quiet --no-deps --requirement $<
	for name in ssl crypto; do ln -sf ../../openssl-1.0/lib/lib$$name.so.1.0.0 $(PADDLE_CLIENT)/lib/lib$$name.so.10; done
	$(CC) -shared -fPIC -Wl,--version-script=tests/real/paddle_client/dl_sym.map \
		-o $(PADDLE_CLIENT)/lib/dl_sym.so tests/real/paddle_client/dl_sym.c
	@touch $@

# Baidu's LAC, for its models over sequences. Its setup.py needs an old setuptools.
$(TOOLS)/lac/.installed: $(TOOLS)/.conda
	$(PADDLE_CLIENT)/bin/pip install --quiet --no-deps --no-build-isolation --upgrade --target $(@D) lac==2.1.2
	@touch $@

# A link to the environment that `opserve convert` makes, which has torch and transformers.
$(EXPORTERS): $(wildcard server/opserve_server/convert/requirements/*.txt) | $(VENV)/.dev
	@mkdir -p $(TOOLS)
	folder=$$($(BIN)/python -c 'from opserve_server.convert.environment import exporters; print(exporters())') && \
		ln -sfn "$$folder" $(@D)
	@touch $@

# The libraries that give the tests their expected values: those, and a few more on top.
$(REFERENCE)/.installed: requirements/reference.txt $(EXPORTERS)
	$(BIN)/python -m venv --clear $(REFERENCE)
	realpath $(TOOLS)/exporters/lib/*/site-packages > $$(echo $(REFERENCE)/lib/*/site-packages)/exporters.pth
	$(REFERENCE)/bin/pip install --quiet --requirement $<
	@touch $@

CONVERT_sst2 := hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
CONVERT_ner := hf:dslim/bert-base-NER
CONVERT_ms-marco := hf:cross-encoder/ms-marco-MiniLM-L6-v2
CONVERT_e5 := hf:intfloat/e5-small-v2
CONVERT_squad := hf:distilbert/distilbert-base-cased-distilled-squad
CONVERT_mnli := hf:facebook/bart-large-mnli
CONVERT_resnet := hf:microsoft/resnet-50
CONVERT_vit := hf:google/vit-base-patch16-224
CONVERT_resnet18 := hf:timm/resnet18.a1_in1k
CONVERT_detr := hf:facebook/detr-resnet-50
CONVERT_distilgpt2 := hf:distilbert/distilgpt2
CONVERT_xlm-roberta := hf:FacebookAI/xlm-roberta-base
CONVERT_t5-small := hf:google-t5/t5-small
CONVERT_t5-small-int8 := $(CONVERT_t5-small) --quantize int8
CONVERT_flan-t5-small := hf:google/flan-t5-small
CONVERT_smollm2 := hf:HuggingFaceTB/SmolLM2-135M-Instruct
CONVERT_smollm2-int4 := $(CONVERT_smollm2) --quantize int4

$(EXPORTED) $(EXPORTED_FOR_RELEASE) $(EXPORTS)/t5-small-int8: $(EXPORTS)/%: $(EXPORTERS) $(wildcard server/opserve_server/convert/hugging_face*.py)
	rm -rf $@
	$(BIN)/opserve convert $(CONVERT_$*) $@
