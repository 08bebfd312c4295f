# What the benchmark needs besides the development environment.

PEERS := $(foreach peer,mosec litserve mlserver ctranslate2 genai,.venv-peers/$(peer)/.installed)
LLAMA := $(TOOLS)/llama.cpp/bin

.PHONY: bench-tools
bench-tools: $(PEERS) $(addprefix $(EXPORTS)/,t5-small t5-small-int8 t5-small-ctranslate2 smollm2 smollm2-int4)
bench-tools: $(addprefix $(EXPORTS)/smollm2-,fp32.gguf int4.gguf)
bench-tools: $(REFERENCE)/.installed $(EXPORTS)/ms-marco
	$(call APT,wrk)

# The servers that it compares us with, each in an environment of its own.
.venv-peers/%/.installed: requirements/peers/%.txt requirements/peers/common.txt | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirement $<
	@touch $@

$(EXPORTS)/t5-small-ctranslate2: .venv-peers/ctranslate2/.installed $(EXPORTERS)
	PYTHONPATH=$(TOOLS)/exporters/optimum:$$(echo $(<D)/lib/*/site-packages) $(TOOLS)/exporters/bin/python \
		-m ctranslate2.converters.transformers --model google-t5/t5-small --output_dir $@ --force

$(LLAMA)/llama-server:
	$(CONDA)/llama.cpp 'llama.cpp=9222=cpu*'

$(EXPORTS)/smollm2-fp32.gguf: .venv-peers/gguf/.installed benchmarks/peers/write_gguf.py
	$(<D)/bin/python -m benchmarks.peers.write_gguf $(CONVERT_smollm2:hf:%=%) $@

# As in our int4 export, every matrix has 4 bits a weight and a scale for each 32 weights.
$(EXPORTS)/smollm2-int4.gguf: $(EXPORTS)/smollm2-fp32.gguf | $(LLAMA)/llama-server
	$(LLAMA)/llama-quantize --pure $< $@ Q4_0 > /dev/null
