HOTPOT = --search.corpus "$(DATA)/hotpotqa/corpus.jsonl.gz" --search.top-k 3 --search.max-chars 350

.PHONY: hotpotqa

hotpotqa: $(CORE)  ## Train a search agent on HotpotQA, beside one that may not search: DATA=DIR
	$(NEEDS_DATA)
	$(HYBRIDLINK) data convert "$(DATA)/hotpotqa/train.jsonl.gz" $(HOTPOT) --overwrite --out runs/hotpotqa/data/train.jsonl
	$(RUN) -m benchmarks.hotpotqa closed-book runs/hotpotqa/data/train.jsonl
	$(RUN) train_sft.py --config benchmarks/hotpotqa/sft-closed-book.yaml --nproc 1
	$(RUN) train_sft.py --config benchmarks/hotpotqa/sft.yaml --nproc 1 $(HOTPOT)
	$(RUN) train_rl.py --config benchmarks/hotpotqa/rl.yaml $(HOTPOT) --data.0.path "$(DATA)/hotpotqa/train.jsonl.gz"
	$(HYBRIDLINK) eval --model runs/hotpotqa/closed-book,runs/hotpotqa/rl --task hotpotqa --data "$(DATA)" \
		$(HOTPOT) --max-samples 200 --budget 200 --engine.max-batch 128 --out runs/hotpotqa/eval
	$(RUN) -m benchmarks.hotpotqa recall "$(DATA)/hotpotqa/validation.jsonl.gz" runs/hotpotqa/eval/episodes.jsonl
