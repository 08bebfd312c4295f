# The models that the real tests serve, each made by `opserve convert`.
CONVERT_sst2 := hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
CONVERT_ner := hf:dslim/bert-base-NER
CONVERT_resnet := hf:microsoft/resnet-50
CONVERT_t5-small := hf:google-t5/t5-small
CONVERT_t5-small-int8 := $(CONVERT_t5-small) --quantize int8
CONVERT_flan-t5-small := hf:google/flan-t5-small
CONVERT_smollm2 := hf:HuggingFaceTB/SmolLM2-135M-Instruct
CONVERT_smollm2-int4 := $(CONVERT_smollm2) --quantize int4
EXPORTED := $(addprefix $(EXPORTS)/,sst2 ner resnet t5-small flan-t5-small smollm2 smollm2-int4)

.PHONY: exports
test-real: exports

# An exporter mostly keeps one core busy.
exports: $(EXPORTERS)
	$(MAKE) --jobs 2 --output-sync $(EXPORTED)

$(EXPORTED) $(EXPORTS)/t5-small-int8: $(EXPORTS)/%: $(EXPORTERS) $(wildcard server/opserve_server/conversion/hugging_face*.py)
	rm -rf $@
	$(BIN)/opserve convert $(CONVERT_$*) $@
