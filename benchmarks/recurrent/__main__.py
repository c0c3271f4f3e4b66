"""Time greedy generation on a random model of Qwen3.5's shape, in our engine and in transformers' `generate`.

All prompts have the same length, so `generate` pads nothing, and every sequence writes the same number of tokens.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hybridlink.config.generation import EngineSettings, Rules, Sampling
from hybridlink.episode import Prompt
from hybridlink.model.checkpoint import load_model
from rollout.engine.sequence import Request
from rollout.episode import generate
from rollout.loading import make_engine

# With 24 layers, these sizes give about 0.75B parameters. Three layers in four are gated delta nets.
_SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
_SHAPE |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"batch": 32, "prompt": 64, "tokens": 64, "layers": 24, "vocabulary": 248_320, "repeats": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _write_model(Path(folder), args.layers, args.vocabulary)
        model = load_model(folder)
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=model.backbone.dtype).to(model.device)
    prompts = torch.randint(1, args.vocabulary, (args.batch, args.prompt))
    rules = Rules(budget=args.tokens, text_only=True, loop_window=0)
    requests = [Request(Prompt(ids, ""), rules, Sampling(temperature=0), 0) for ids in prompts.tolist()]
    engine = make_engine(model, EngineSettings(max_batch=args.batch))

    def ours() -> int:
        return sum(episode.text_tokens for episode in generate(engine, requests))

    def theirs() -> int:
        output = stock.generate(prompts.to(model.device), do_sample=False, max_new_tokens=args.tokens)
        return output[:, args.prompt :].cpu().numel()

    rounds = [(_speed(ours), _speed(theirs)) for _ in range(args.repeats)]
    best, baseline = map(max, zip(*rounds, strict=True))
    print(f"Tokens a second: hf back end {best:,.1f}, generate {baseline:,.1f}; ratio {best / baseline:.2f}")


def _speed(run: Callable[[], int]) -> float:
    start = time.perf_counter()
    return run() / (time.perf_counter() - start)


def _write_model(folder: Path, layers: int, vocabulary: int) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=layers, vocab_size=vocabulary, **_SHAPE)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)


if __name__ == "__main__":
    main()
