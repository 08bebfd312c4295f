test-real: $(TOOLS)/kubernetes/.installed

$(TOOLS)/kubernetes/.installed:
	micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(@D) \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd
	@touch $@
