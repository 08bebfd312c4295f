# What the benchmark needs besides the development environment.

PEERS := $(foreach peer,mosec litserve mlserver ctranslate2 genai,.venv-peers/$(peer)/.installed)

.PHONY: bench-tools
bench-tools: $(PEERS) $(addprefix $(EXPORTS)/,t5-small t5-small-int8 t5-small-ctranslate2 smollm2 smollm2-int4)
	$(call APT,wrk)

# The servers that it compares us with, each in an environment of its own.
.venv-peers/%/.installed: requirements/peers/%.txt requirements/peers/common.txt | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirement $<
	@touch $@

$(EXPORTS)/t5-small-ctranslate2: .venv-peers/ctranslate2/.installed $(EXPORTERS)
	PYTHONPATH=$(TOOLS)/exporters/optimum:$$(echo $(<D)/lib/*/site-packages) $(TOOLS)/exporters/bin/python \
		-m ctranslate2.converters.transformers --model google-t5/t5-small --output_dir $@ --force
