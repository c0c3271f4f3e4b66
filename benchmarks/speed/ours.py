"""These functions run the same jobs on our engine."""

from collections.abc import Iterable
from dataclasses import replace

from benchmarks.speed.jobs import Group, Round, SlowTool, TextJob
from benchmarks.speed.measuring import Work
from hybridlink.config.generation import Rules, Sampling, Span
from hybridlink.episode import Episode, Prompt, Text
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import Request
from rollout.envs.base import ToolEnvironment
from rollout.episode import generate, run_turn


def text(engine: AsyncEngine, jobs: list[TextJob]) -> Work:
    stops, engine.model.renderer.stop_ids = engine.model.renderer.stop_ids, frozenset()
    rules = (Rules(budget=job.new_tokens, text_only=True, loop_window=0) for job in jobs)
    requests = (Request(Prompt(job.prompt, ""), own) for job, own in zip(jobs, rules, strict=True))
    try:
        episodes = generate(engine, requests)
    finally:
        engine.model.renderer.stop_ids = stops
    tokens = [[token for part in episode.of_type(Text) for token in part.ids] for episode in episodes]
    return Work(sum(map(len, tokens)), tokens=tokens)


def thoughts(engine: AsyncEngine, jobs: Iterable[TextJob], share: float) -> Work:
    """Take as many passes as `text` does, with that share of them in a latent span."""

    def script(job: TextJob) -> tuple[Request, list[Round]]:
        steps = max(1, round(share * (job.new_tokens - 2)))
        rounds = [Round([engine.model.renderer.latent], steps, job.prompt[:1] * (job.new_tokens - steps - 2))]
        return Request(Prompt(job.prompt, "", opens_think=True), Rules(budget=job.new_tokens, loop_window=0)), rounds

    return _scripted(engine, map(script, jobs), [])


def rollouts(engine: AsyncEngine, groups: list[Group], tool: SlowTool) -> Work:
    rules, sampling = Rules(loop_window=0), Sampling(temperature=1)
    scripts = (
        (Request(Prompt(group.prompt, ""), rules, sampling, seed), rounds)
        for group in groups
        for seed, rounds in enumerate(group.samples)
    )
    return _scripted(engine, scripts, [tool])


def with_costs(engine: AsyncEngine, work: Work) -> Work:
    """Every position meets the layers' weights, and every generated one the head's too."""
    model, core = engine.model, engine.core
    head = model.head.weight.numel()
    layers = sum(weight.numel() for weight in model.backbone.parameters()) - head * (1 if model.tied else 2)
    gigabytes = core.batches_computed * (layers + head) * model.head.weight.dtype.itemsize / 1e9
    return replace(work, gflop=2 * (core.positions_computed * layers + work.passes * head) / 1e9, gigabytes=gigabytes)


def _scripted(engine: AsyncEngine, scripts: Iterable[tuple[Request, list[Round]]], tools: list[SlowTool]) -> Work:
    """The engine samples and asks for exits as always; the script's token then takes the sampled one's place."""
    env = ToolEnvironment(tools, engine.settings.tool_threads)

    async def run(request: Request, rounds: list[Round]) -> Episode:
        sequence = engine.add(request, env.tools)
        tokens = iter([token for part in rounds for token in (*part.before, *part.after)])
        lengths, append = iter([part.steps for part in rounds]), sequence.append_token

        def scripted(token: int, logprob: float, drafted: bool = False) -> None:
            if (token := next(tokens)) == sequence.renderer.latent:
                sequence.span = Span(min_steps=0, max_steps=next(lengths))
            append(token, logprob, drafted)

        sequence.append_token = scripted  # type: ignore[method-assign]
        episode = await run_turn(engine, env, sequence)
        del sequence.append_token  # The two would otherwise keep each other alive.
        return episode

    return Work(sum(episode.forward_passes for _, episode in engine.as_completed(run(*script) for script in scripts)))
