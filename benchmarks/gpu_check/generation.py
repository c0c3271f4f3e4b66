"""The parts `hf`, `split` and `native` check and time a back end, and `stock` times vLLM on text."""

import functools
import os
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.agreement import Deviation, deviation
from benchmarks.gpu_check.models import make_model
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.scale import Shape, Workload
from benchmarks.speed.measuring import now
from hybridlink.config.backend import BackendName, VllmSettings
from hybridlink.config.generation import EngineSettings, Rules, Sampling, SpanChanges
from hybridlink.episode import Episode, Prompt, Thought
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.weights import LINK_PREFIX, plain_parameters
from rollout.backends.load import load_backend
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Request
from rollout.episode import generate
from rollout.loading import make_engine

VLLM_SHARE = 0.4  # vLLM takes this share of the GPU's memory, on every side.
_PATIENCE = 20  # No run of a workload starts once those after the first have taken this many seconds.

Generate = Callable[[list[list[int]], int], int]  # It takes prompts and the passes for each, and counts those made.


def prompts(workload: Workload, shape: Shape, seed: int) -> list[list[int]]:
    """Another seed gives other words, so no run finds its prompts in a cache. The last word times the first span."""
    words = functools.partial(random.Random(f"{workload} {seed}").choices, shape.word_ids)
    shared = words(k=workload.shared)
    return [shared + words(k=length) for length in workload.own_lengths()]


def requests(batch: list[list[int]], passes: int, shape: Shape, temperature: float) -> list[Request]:
    """The head is asked at each step after a span's first few, and with the first weights it never ends one."""
    rng, sampling = random.Random(0), Sampling(temperature=temperature)
    spans = (SpanChanges(min_steps=2, max_steps=rng.randint(*shape.stretch)) for _ in batch)
    return [
        Request(Prompt(ids, "", opens_think=True), Rules(budget=passes, loop_window=0, span=span), sampling, seed)
        for seed, (ids, span) in enumerate(zip(batch, spans, strict=True))
    ]


def _backend(name: BackendName, part: Part) -> None:
    scale, shape, started = part.scale, part.scale.generating, now()
    engine = open_backend(name, part, "generating", sleeps=True)
    latent_shares = []

    def run(batch: list[list[int]], passes: int) -> int:
        episodes = generate(engine, requests(batch, passes, shape, temperature=1))
        done = sum(episode.forward_passes for episode in episodes)
        if passes > 1:
            latent_shares.append(sum(episode.latent_steps for episode in episodes) / done)
        return done

    _time_start(part, run, started)
    compile_now(engine)
    device = pick_device()
    bounds = Deviation(**part.result_of("models")["bounds"])
    greedy = requests(prompts(scale.checked, shape, 0), scale.checked.passes, shape, temperature=0)

    def agrees(label: str, episodes: list[Episode], model: tuple[Any, Any]) -> bool:
        found = deviation(*model, episodes, engine.model.renderer.end_latent)
        part.record(**{label: found._asdict()})
        return found.within(bounds)

    before, limits = generate(engine, greedy), {(request.rules.span.max_steps, "max_steps") for request in greedy}
    part.check("greedy", agrees("before_update", before, make_model(shape, device, pick_dtype(device))))
    part.check("spans_end_at_max_steps", _spans(before) == limits)
    _time(part, run)
    part.record(latent_share=sum(latent_shares) / len(latent_shares))

    backbone, link = updated = make_model(shape, device, pick_dtype(device), updated=True)
    part.check("stale_weights_are_noticed", not agrees("stale", before, updated))
    started = now()
    replace_weights(engine, dict([*backbone.named_parameters(), *link.named_parameters(LINK_PREFIX.removesuffix("."))]))
    part.record(sleep_and_load_seconds=now() - started)
    after = generate(engine, greedy)  # A stale cache would still hold these prompts.
    part.check("greedy_after_update", agrees("after_update", after, updated))
    part.check("spans_end_by_the_head", _spans(after) == {(2, "anchor")})
    core: Any = engine.core
    paths = core.hf.runner.describe() if core.hf else {}
    part.record(paths=paths | ({"vllm": core.backend.describe()} if core.backend else {}))


hf, split, native = (functools.partial(_backend, name) for name in ("hf", "vllm", "vllm_native"))


def open_backend(backend: BackendName, part: Part, model: str, sleeps: bool = False) -> AsyncEngine:
    scale = part.scale
    settings = EngineSettings(max_batch=scale.largest_batch, cache_tokens=scale.cache_tokens)
    vllm_settings = VllmSettings(gpu_memory_utilization=VLLM_SHARE)
    loaded, vllm = load_backend(part.model(model), backend, vllm_settings, settings, scale.context, sleeps=sleeps)
    return make_engine(loaded, settings, vllm)


def compile_now(engine: AsyncEngine) -> None:
    """`hf` compiles only well into a long job, and the speed of such a job is what is timed."""
    hf: Any = engine.core.hf
    if hf and hf.runner.graphs is not None:
        hf.runner.graphs.compile()


@torch.no_grad()
def replace_weights(engine: AsyncEngine, weights: Mapping[str, Tensor]) -> None:
    """Sleep and take new weights, as a rollout worker does between two steps of RL, but from this process."""
    vllm: Any = engine.core.backend
    engine.core.sleep()
    if vllm:
        vllm.sleep()
        vllm.start_sync(wake=True)
        vllm.load({name: weight for name, weight in weights.items() if not name.startswith(LINK_PREFIX)})
    for name, parameter in plain_parameters(engine.model).items():
        parameter.copy_(weights[name])
    if vllm:
        vllm.finish_sync()
    engine.core.reset_cache()


def _spans(episodes: list[Episode]) -> set[tuple[int, str]]:
    return {(span.steps, span.exit) for episode in episodes for span in episode.of_type(Thought) if span.closed}


def stock(part: Part) -> None:
    started = now()
    _, run = open_stock(part, "generating")
    _time_start(part, run, started)
    _time(part, run)


def open_stock(part: Part, model: str, **options: Any) -> tuple[Any, Generate]:
    """Start vLLM as it ships. It returns the sampled tokens' log-probs, which RL needs and our back ends give."""
    if part.small:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # This spares a second import.
    from vllm import LLM, SamplingParams

    options |= {"max_model_len": part.scale.context, "max_num_seqs": part.scale.largest_batch}
    options |= {"enforce_eager": True} if part.small else {"gpu_memory_utilization": VLLM_SHARE}
    dtype = str(pick_dtype(pick_device())).removeprefix("torch.")
    llm = LLM(str(part.model(model)), dtype=dtype, skip_tokenizer_init=True, **options)

    def run(batch: list[list[int]], passes: int) -> int:
        sampling = SamplingParams(temperature=1, max_tokens=passes, ignore_eos=True, detokenize=False, logprobs=0)
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in batch], sampling, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    return llm, run


def _time_start(part: Part, run: Generate, started: float) -> None:
    """Record the seconds until the model is loaded, and until the first step after a prefill has given its token."""
    loaded = now()
    run(prompts(part.scale.workloads["1"], part.scale.generating, 0), 2)
    part.record(start_seconds=loaded - started, first_token_seconds=now() - started)


def _time(part: Part, run: Generate) -> None:
    """The best run counts, which leaves out compiling. Runs of one pass time the prefill alone."""
    shape, bandwidth, figures = part.scale.generating, _bandwidth(), {}
    torch.cuda.empty_cache()
    part.record(bytes_per_second=bandwidth)
    for name, workload in part.scale.workloads.items():
        seconds, prefill = (_best(part, run, work) for work in (workload, replace(workload, passes=1)))
        limit = decode_bytes(workload, shape, pick_dtype(pick_device()).itemsize)
        limit_seconds = limit / bandwidth
        figures[name] = {
            "passes_per_second": workload.sequences * workload.passes / seconds,
            "seconds": seconds,
            "prefill_seconds": prefill,
            "share_of_bandwidth": limit_seconds / (seconds - prefill) if seconds > prefill else None,
        }
        part.record(workloads=figures)


def _best(part: Part, run: Generate, workload: Workload) -> float:
    times = []
    for passes, seconds in timed_runs(part, run, workload, functools.partial(prompts, shape=part.scale.generating)):
        if passes != workload.sequences * workload.passes:
            raise RuntimeError(f"{workload} made {passes} passes, so the sides would not be doing the same work")
        times.append(seconds)
    return min(times)


def timed_runs(
    part: Part, run: Generate, workload: Workload, make_prompts: Callable[..., list[list[int]]]
) -> list[tuple[int, float]]:
    """Return what each run counted, and its seconds. Each has new prompts."""
    runs: list[tuple[int, float]] = []
    while len(runs) < part.scale.runs and sum(seconds for _, seconds in runs[1:]) < _PATIENCE:
        batch, start = make_prompts(workload, seed=1 + len(runs)), now()
        runs.append((run(batch, workload.passes), now() - start))
    return runs


def decode_bytes(workload: Workload, shape: Shape, itemsize: int) -> float:
    """Count the bytes that the steps after the prefill read: the weights, and each sequence's keys and values."""
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    weights = shape.width * (shape.vocabulary + shape.layers * (attention + 3 * shape.mlp))
    cached = sum(workload.shared + own + workload.passes / 2 for own in workload.own_lengths())
    return (workload.passes - 1) * (weights + cached * 2 * shape.layers * shape.kv_heads * shape.head_dim) * itemsize


def _bandwidth() -> float:
    """Measure the bytes read and written in a second, by a copy too large for any cache."""
    device = pick_device()
    source = torch.ones(2**26 if device.type == "cpu" else 2**31, dtype=torch.uint8, device=device)
    target, times = source.clone(), []
    for _ in range(5):
        start = now()
        target.copy_(source)
        times.append(now() - start)
    return 2 * source.nbytes / min(times)
