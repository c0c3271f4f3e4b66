.PHONY: gpu-check

gpu-check: $(ALL)  ## Check and time the back ends and both trainers on one GPU: [SMALL=1] [ARGS="PART ..."]
	$(RUN) -m benchmarks.gpu_check $(if $(filter-out 0,$(SMALL)),--small) $(ARGS)
