test-real: $(TOOLS)/.chromium

# The browser that the console's tests drive.
$(TOOLS)/.chromium:
	command -v chromium || $(if $(filter 0,$(shell id -u)),,sudo) sh -c \
		'apt-get -o DPkg::Lock::Timeout=300 update -qq && \
		apt-get -o DPkg::Lock::Timeout=300 install -qq --no-install-recommends chromium'
	@mkdir -p $(TOOLS) && touch $@
