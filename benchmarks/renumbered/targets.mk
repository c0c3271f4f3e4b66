.PHONY: renumbered renumbered-cpu

renumbered: $(CORE)  ## Do thoughts pay? Five ways to think on renumbered GSM8K, on one GPU: DATA=DIR [OUT=DIR ARGS=]
	$(NEEDS_DATA)
	$(RUN) -m benchmarks.renumbered compare "$(DATA)" --size gpu --out "$(or $(OUT),runs/$@)" $(ARGS)

renumbered-cpu: $(CORE)  ## The same with 24 templates and small numbers, for a CPU: DATA=DIR [OUT=DIR ARGS=]
	$(NEEDS_DATA)
	$(RUN) -m benchmarks.renumbered compare "$(DATA)" --size cpu --out "$(or $(OUT),runs/$@)" $(ARGS)
