.PHONY: bench-shards
bench-shards: $(VENV)/.dev $(TOOLS)/.extras $(TOOLS)/.iproute2 $(EXPORTS)/smollm2
	$(BIN)/python -m benchmarks.shards --python $(TOOLS)/extras-3.11/bin/python $(ARGS)
