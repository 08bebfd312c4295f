test-real: $(TOOLS)/.iproute2

# For the network namespaces that Ray, MPI and Kubernetes are kept in.
$(TOOLS)/.iproute2:
	command -v ip || $(if $(filter 0,$(shell id -u)),,sudo) sh -c \
		'apt-get update -qq && apt-get install -qq --no-install-recommends iproute2'
	@mkdir -p $(TOOLS) && touch $@
