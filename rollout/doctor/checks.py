"""These checks take a tiny copy of a model through generation, SFT, RL and export, with the code that real runs use."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Episode
from hybridlink.errors import InputError
from hybridlink.model.backbone import cache_obstacle
from hybridlink.model.checkpoint import load_model
from hybridlink.model.export import export_model
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.weights import merged_weights, plain_parameters
from hybridlink.training.api import train_sft
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.learner import Learner
from hybridlink.training.rl.losses import Sample
from rollout.doctor.tiny_copy import write_tiny_copy
from rollout.episode import generate, make_request
from rollout.loading import make_engine

MAX_LOGPROB_GAP = 1e-4
_QUESTIONS = ["Any jam left?", "Count the jars on every shelf. " * 10, "How many jars are in 3 crates of 4?"]
_ROWS = [
    {"question": f"{sum_}?", "rounds": [{"assistant": f"<think><latent>{sum_}={result}</latent></think>{result}"}]}
    for sum_, result in [("3*4", 12), ("19-2-10", 7)]
]


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool
    detail: str


class _Wrong(Exception):
    """A check ran to its end, and its result is not the right one."""


def examine(source: Path, work: Path) -> Iterator[Finding]:
    """Yield a finding for each check. A check whose input an earlier one failed to make is left out."""
    base, full, lora, improved = (work / name for name in ("base", "full", "lora", "improved"))
    checks: list[tuple[str, Path, Callable[[], str]]] = [
        ("load", source, lambda: _load(source, base)),
        ("generation", base / "config.json", lambda: _generation(base)),
        ("SFT", base / "config.json", lambda: _sft(base, full)),
        ("SFT with LoRA", base / "config.json", lambda: _sft(base, lora, lora={"rank": 4})),
        ("RL", full / "final", lambda: _rl(full / "final", improved)),
        ("export", improved / "config.json", lambda: _export(base, improved, work / "export")),
    ]
    for name, needed, check in checks:
        if not needed.exists():
            continue
        try:
            yield Finding(name, True, check())
        except Exception as error:  # An architecture that does not fit may raise anything.
            kind = "" if isinstance(error, InputError | _Wrong) else f"{type(error).__name__}: "
            yield Finding(name, False, kind + " ".join(str(error).split())[:400])
            if name == "load":
                return


def _load(source: Path, base: Path) -> str:
    write_tiny_copy(source, base)
    model = load_model(base)
    if not model.packs:
        return "one sequence at a time"
    return "batched, without drafts" if cache_obstacle(model.config) else "batched"


def _generation(base: Path) -> str:
    model = load_model(base)
    stock = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    rules = Rules(budget=12, text_only=True)
    requests = [make_request(model, question, rules, Sampling(temperature=0), 0) for question in _QUESTIONS]
    banned = [token for token in model.renderer.anchors if token >= 0]
    banned += range(model.renderer.size, len(stock.get_output_embeddings().weight))
    for request, batched in zip(requests, generate(make_engine(model), requests), strict=True):
        (alone,) = generate(make_engine(model), [request])
        prompt, written = torch.tensor([request.prompt.ids]), _ids(model, alone)[len(request.prompt.ids) :]
        expected = stock.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            use_cache=False,  # Across LongRoPE's limit, the cached `generate` departs from the model's own logits.
            max_new_tokens=len(written),
            suppress_tokens=[token for token in banned if token not in written] or None,
        )
        if _ids(model, alone) != expected[0].tolist():
            raise _Wrong("greedy text differs from that of transformers' generate")
        if _ids(model, batched) != _ids(model, alone):
            raise _Wrong("greedy text depends on the rest of the batch")
    return "greedy text equals transformers', alone and in a batch"


def _ids(model: HybridModel, episode: Episode) -> list[int]:
    return model.lay_out([episode]).ids.tolist()


def _sft(base: Path, output: Path, **settings: Any) -> str:
    stage = {"epochs": 2, "lr": 1e-3}
    stages = dict.fromkeys(["format_activation", "hybridlink_activation", "self_conditioned"], stage)
    settings |= {"stages": stages, "batch_size": 2, "micro_batch_size": 2, "system_prompt": "", "warmup": 0}
    run = train_sft(base, _ROWS, output, nproc=1, **settings)
    _check_state(base, run.final)
    return "three stages train, save and load"


def _check_state(base: Path, trained: Path) -> None:
    before, after = (load_file(folder / "model.safetensors") for folder in (base, trained))
    if differing := sorted(before.keys() ^ after.keys()):
        raise _Wrong(f"the checkpoint's tensors are not the base model's: {differing[0]}")
    if all(torch.equal(before[name], after[name]) for name in before if before[name].shape == after[name].shape):
        raise _Wrong("training changed no weight")
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (base, trained)]
    for (name, buffer), kept in zip(models[0].named_buffers(), models[1].buffers(), strict=True):
        if not torch.equal(buffer, kept):
            raise _Wrong(f"the buffer {name} has changed")


def _rl(folder: Path, output: Path) -> str:
    """Take two steps, so that the second one's rollouts come from synced weights."""
    values = {"model": str(folder), "data": "unread", "output": output, "minibatches": 1, "lr": 1e-3}
    sampler = load_model(folder).requires_grad_(False)
    assert sampler.agent_config is not None
    learner = Learner(RLConfig.model_validate(values).learner_settings, folder, sampler.agent_config, None, None)
    for model in (sampler, learner.model):
        _favour_thinking(model)
    rules, gap, latent_steps = Rules.model_validate({"budget": 24, "span": {"min_steps": 2, "max_steps": 4}}), 0.0, 0
    engine = make_engine(sampler)
    for step in (1, 2):
        requests = [
            make_request(sampler, question, rules, Sampling(temperature=1), 10 * step + seed)
            for seed, question in enumerate(_QUESTIONS)
        ]
        episodes = generate(engine, requests)
        latent_steps += sum(episode.latent_steps for episode in episodes)
        with torch.no_grad():
            replayed = learner.model.replay(learner.model.lay_out(episodes), 1.0)
        sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
        gap = max(gap, (replayed - sampled).abs().max().nan_to_num(math.inf).item())
        learner.update([[Sample(episode, (-1.0) ** index) for index, episode in enumerate(episodes)]], step)
        weights = plain_parameters(sampler)
        for name, value in merged_weights(learner.model, torch.float32):
            weights[name].copy_(value)
        engine.core.reset_cache()
    if not latent_steps:
        raise _Wrong("no episode took a latent step")
    if gap >= MAX_LOGPROB_GAP:
        raise _Wrong(f"the learner's log-probs are up to {gap:.1e} from the sampler's")
    learner.save(output, with_state=False)
    return f"log-probs within {gap:.0e} of the sampler's, over {latent_steps} latent steps"


def _favour_thinking(model: HybridModel) -> None:
    """Bias the LM head, so that a nearly random model opens latent spans and does not stop early."""
    renderer = model.renderer
    bias = torch.zeros(len(model.head.weight))
    bias[[renderer.think, renderer.latent]] = math.log(renderer.size) + 2
    bias[[*renderer.stop_ids]] = -20
    model.head.bias = torch.nn.Parameter(bias, requires_grad=False)


@torch.no_grad()
def _export(base: Path, trained: Path, out: Path) -> str:
    export_model(trained, out)
    _check_state(base, out)
    model, ids = load_model(trained), torch.arange(5, 25)
    ours = model.head.logits(model.hidden(model.embed(ids), [len(ids)]))
    stock = AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager")
    theirs = stock(ids[None]).logits[0, :, : ours.size(1)]
    spans = [model.renderer.latent, model.renderer.end_latent]  # An export keeps plain transformers from opening one.
    theirs[:, spans] = ours[:, spans]
    if not torch.allclose(ours, theirs, atol=1e-3):
        raise _Wrong("transformers gives the export other logits")
    return "transformers loads it, and gives the same logits"
