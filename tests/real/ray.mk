test-real: $(TOOLS)/.iproute2

# For the network namespaces that Ray, MPI and Kubernetes are kept in.
$(TOOLS)/.iproute2:
	command -v ip || $(if $(filter 0,$(shell id -u)),,sudo) sh -c \
		'apt-get update -qq && apt-get install -qq --no-install-recommends iproute2'
	@mkdir -p $(TOOLS) && touch $@

.PHONY: bench-ray
bench-ray: $(VENV)/.dev $(TOOLS)/.extras $(TOOLS)/.iproute2
	$(BIN)/python -m benchmarks.ray_cost --python $(TOOLS)/extras-3.11/bin/python $(ARGS)
