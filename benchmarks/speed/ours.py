"""The same jobs on our engine, on any back end."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from benchmarks.speed.jobs import Group, Round, TextJob
from benchmarks.speed.measuring import Work
from hybridlink.config.generation import Rules, Sampling, Span, SpanChanges
from hybridlink.episode import Episode, Prompt, Text
from rollout.engine.sequence import Request
from rollout.envs.loop import AgentLoop, RolloutCoroutine


def text(engine: AgentLoop, jobs: list[TextJob]) -> Work:
    stops, engine.model.renderer.stop_ids = engine.model.renderer.stop_ids, frozenset()
    rules = (Rules(budget=job.new_tokens, text_only=True, loop_window=0) for job in jobs)
    requests = (Request(Prompt(job.prompt, ""), own) for job, own in zip(jobs, rules, strict=True))
    try:
        episodes = engine.generate(requests)
    finally:
        engine.model.renderer.stop_ids = stops
    tokens = [[token for part in episode.of_type(Text) for token in part.ids] for episode in episodes]
    return Work(sum(map(len, tokens)), tokens=tokens)


def thoughts(engine: AgentLoop, jobs: Iterable[TextJob], share: float) -> Work:
    """As many passes as `text` takes, with that share of them in a latent span."""
    renderer = engine.model.renderer

    def script(job: TextJob) -> RolloutCoroutine:
        steps = max(1, round(share * (job.new_tokens - 2)))
        rounds = [Round([renderer.latent], steps, job.prompt[:1] * (job.new_tokens - steps - 2))]
        request = Request(Prompt(job.prompt, "", opens_think=True), Rules(budget=job.new_tokens, loop_window=0))
        return _scripted(engine, request, rounds)

    return _counted(engine.run_rollouts(map(script, jobs)))


def one_span(engine: AgentLoop, jobs: list[TextJob], share: float) -> Work:
    """The same with no script, for a back end that chooses its tokens on the device: a span, and then free text."""
    renderer = engine.model.renderer

    def script(job: TextJob) -> RolloutCoroutine:
        span = SpanChanges(min_steps=0, max_steps=max(1, round(share * (job.new_tokens - 2))))
        rules = Rules(budget=job.new_tokens + 1, loop_window=0, span=span, text_only=True)  # no second span
        sequence = engine.submit(Request(Prompt(job.prompt[:-1], "", opens_think=True), rules))
        sequence.append_token(renderer.latent, 0)  # in place of the prompt's last token
        yield [sequence]
        return sequence.episode()

    stops, renderer.stop_ids = renderer.stop_ids, frozenset()
    try:
        return Work(_counted(engine.run_rollouts(map(script, jobs))).passes - len(jobs))
    finally:
        renderer.stop_ids = stops


def rollouts(engine: AgentLoop, groups: list[Group]) -> Work:
    rules, sampling = Rules(loop_window=0), Sampling(temperature=1)
    scripts = (
        _scripted(engine, Request(Prompt(group.prompt, ""), rules, sampling, seed), rounds)
        for group in groups
        for seed, rounds in enumerate(group.samples)
    )
    return _counted(engine.run_rollouts(scripts))


def with_costs(engine: AgentLoop, work: Work) -> Work:
    """Every position meets the layers' weights, and every generated one the head's too."""
    model = engine.model
    head = model.head.weight.numel()
    layers = sum(one.numel() for one in model.backbone.parameters()) - head * (1 if model.tied else 2)
    gigabytes = engine.batches_computed * (layers + head) * model.head.weight.dtype.itemsize / 1e9
    return replace(work, gflop=2 * (engine.positions_computed * layers + work.passes * head) / 1e9, gigabytes=gigabytes)


def _scripted(engine: AgentLoop, request: Request, rounds: list[Round]) -> RolloutCoroutine:
    """The engine samples and asks for exits as always; the script's token then takes the sampled one's place."""
    sequence = engine.submit(request)
    tokens = iter([token for one in rounds for token in (*one.before, *one.after)])
    lengths, append = iter([one.steps for one in rounds]), sequence.append_token

    def scripted(_: int, logprob: float) -> None:
        if (token := next(tokens)) == sequence.renderer.latent:
            sequence.span = Span(min_steps=0, max_steps=next(lengths))
        append(token, logprob)

    sequence.append_token = scripted  # type: ignore[assignment,method-assign]
    yield [sequence]
    del sequence.append_token  # or the two would keep each other alive
    return sequence.episode()


def _counted(episodes: Iterator[tuple[int, Episode]]) -> Work:
    return Work(sum(episode.forward_passes for _, episode in episodes))
