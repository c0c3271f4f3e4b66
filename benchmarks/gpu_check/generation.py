"""The parts `hf`, `split` and `native`, which check and time a back end, and `stock`, which times vLLM on text."""

import functools
import os
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu_check.agreement import Deviation, deviation
from benchmarks.gpu_check.models import make_model
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.scale import Shape, Workload
from benchmarks.speed.measuring import now
from hybridlink.config.backend import BackendName
from hybridlink.config.generation import Rules, Sampling, SpanChanges
from hybridlink.episode import Episode, Prompt, Thought
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.link import HybridLink
from hybridlink.model.weights import LINK_PREFIX
from hybridlink.training.rl.config import RLConfig
from rollout.distributed.worker import RolloutWorker
from rollout.engine.sequence import Request

_VLLM_SHARE = 0.4  # of the GPU's memory, on every side
_RUNS, _PATIENCE = 4, 20  # of a workload; none is started once those after the first have taken so many seconds

Generate = Callable[[list[list[int]], int], int]  # prompts and the passes for each -> the passes that were made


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
    worker = _worker(name, part)
    part.record(start_seconds=now() - started)
    latent_shares = []

    def generate(batch: list[list[int]], passes: int) -> int:
        episodes = worker.engine.generate(requests(batch, passes, shape, temperature=1))
        done = sum(episode.forward_passes for episode in episodes)
        if passes > 1:
            latent_shares.append(sum(episode.latent_steps for episode in episodes) / done)
        return done

    device = pick_device()
    bounds = Deviation(**part.result_of("models")["bounds"])
    greedy = requests(prompts(scale.checked, shape, 0), scale.checked.passes, shape, temperature=0)

    def agrees(label: str, episodes: list[Episode], model: tuple[Any, Any]) -> bool:
        found = deviation(*model, episodes, worker.engine.model.renderer.end_latent)
        part.record(**{label: found._asdict()})
        return found.within(bounds)

    before = worker.engine.generate(greedy)
    part.check("greedy", agrees("before_update", before, make_model(shape, device, pick_dtype(device))))
    part.check("spans_end_at_max_steps", _spans(before) == {(one.rules.span.max_steps, "max_steps") for one in greedy})
    _time(part, generate)
    part.record(latent_share=sum(latent_shares) / len(latent_shares))

    updated = make_model(shape, device, pick_dtype(device), updated=True)
    part.check("stale_weights_are_noticed", not agrees("stale", before, updated))
    part.record(**_replace_weights(worker, *updated))
    after = worker.engine.generate(greedy)  # the same prompts, which a stale cache would still hold
    part.check("greedy_after_update", agrees("after_update", after, updated))
    part.check("spans_end_by_the_head", _spans(after) == {(2, "anchor")})
    paths = worker.engine.hf.runner.describe() if worker.engine.hf else {}
    part.record(paths=paths | ({"vllm": worker.vllm.describe()} if worker.vllm else {}))


hf, split, native = (functools.partial(_backend, name) for name in ("hf", "vllm", "vllm_native"))


def _worker(backend: BackendName, part: Part) -> RolloutWorker:
    """The back end as RL runs it."""
    scale, folder = part.scale, part.model("generating")
    engine = {"max_batch": _largest_batch(part), "cache_tokens": scale.cache_tokens}
    rollout = {"backend": backend, "engine": engine, "vllm": {"gpu_memory_utilization": _VLLM_SHARE}}
    unused = {"model": str(folder), "data": "unused", "output": "unused"}
    config = RLConfig.model_validate(unused | {"rules": {"max_context": scale.context}, "rollout": rollout})
    return RolloutWorker(config, folder, AgentConfig())


def _replace_weights(worker: RolloutWorker, backbone: Any, link: HybridLink) -> dict[str, float]:
    """As between two steps of RL, but from this process."""
    started = now()
    worker.sleep()
    slept = now()
    worker.load_weights([*backbone.named_parameters(), *link.named_parameters(LINK_PREFIX.removesuffix("."))])
    return {"sleep_seconds": slept - started, "load_seconds": now() - slept}


def _spans(episodes: list[Episode]) -> set[tuple[int, str]]:
    return {(span.steps, span.exit) for episode in episodes for span in episode.of_type(Thought) if span.closed}


def stock(part: Part) -> None:
    """vLLM as it ships, on the same weights and prompts. It gives the sampled tokens' log-probs, as RL needs."""
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # it needs nvcc, and only serves top-k and top-p
    if part.small:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # which spares a second import
    from vllm import LLM, SamplingParams

    scale, started = part.scale, now()
    sizes = {"max_model_len": scale.context, "max_num_seqs": _largest_batch(part)}
    where = {"enforce_eager": True} if part.small else {"gpu_memory_utilization": _VLLM_SHARE}
    dtype = str(pick_dtype(pick_device())).removeprefix("torch.")
    llm = LLM(str(part.model("generating")), dtype=dtype, skip_tokenizer_init=True, **sizes, **where)
    part.record(start_seconds=now() - started)

    def generate(batch: list[list[int]], passes: int) -> int:
        sampling = SamplingParams(temperature=1, max_tokens=passes, ignore_eos=True, detokenize=False, logprobs=0)
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in batch], sampling, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    _time(part, generate)


def _largest_batch(part: Part) -> int:
    return max(workload.sequences for workload in part.scale.workloads.values())


def _time(part: Part, generate: Generate) -> None:
    """The best run counts, which leaves out compiling. Runs of one pass time the prefill alone."""
    shape, bandwidth, figures = part.scale.generating, _bandwidth(), {}
    torch.cuda.empty_cache()
    part.record(bytes_per_second=bandwidth)
    for name, workload in part.scale.workloads.items():
        seconds, prefill = (_best(generate, one, shape) for one in (workload, replace(workload, passes=1)))
        limit = decode_bytes(workload, shape, pick_dtype(pick_device()).itemsize)
        limit_seconds = limit / bandwidth
        figures[name] = {
            "passes_per_second": workload.sequences * workload.passes / seconds,
            "seconds": seconds,
            "prefill_seconds": prefill,
            "share_of_bandwidth": limit_seconds / (seconds - prefill) if seconds > prefill else None,
        }
        part.record(workloads=figures)


def _best(generate: Generate, workload: Workload, shape: Shape) -> float:
    times: list[float] = []
    while len(times) < _RUNS and sum(times[1:]) < _PATIENCE:
        batch = prompts(workload, shape, 1 + len(times))
        start = now()
        passes = generate(batch, workload.passes)
        times.append(now() - start)
        if passes != workload.sequences * workload.passes:
            raise RuntimeError(f"{workload} made {passes} passes, so the sides would not be doing the same work")
    return min(times)


def decode_bytes(workload: Workload, shape: Shape, itemsize: int) -> float:
    """What the steps after the prefill read: the weights, and each sequence's keys and values."""
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    weights = shape.width * (shape.vocabulary + shape.layers * (attention + 3 * shape.mlp))
    cached = sum(workload.shared + own + workload.passes / 2 for own in workload.own_lengths())
    return (workload.passes - 1) * (weights + cached * 2 * shape.layers * shape.kv_heads * shape.head_dim) * itemsize


def _bandwidth() -> float:
    """Bytes read and written in a second, by a copy too large for any cache."""
    device = pick_device()
    source = torch.ones(2**26 if device.type == "cpu" else 2**31, dtype=torch.uint8, device=device)
    target, times = source.clone(), []
    for _ in range(5):
        start = now()
        target.copy_(source)
        times.append(now() - start)
    return 2 * source.nbytes / min(times)
