import threading

import pytest
import torch

from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Episode, Prompt, Text, Thought
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_model
from hybridlink.model.layout import Slot
from rollout import Agent
from rollout.engine.sequence import Request
from rollout.envs.base import ToolEnvironment
from rollout.episode import generate, make_request, run_episode
from tests.support.engines import engine_for, solo, together
from tests.support.tiny import EIGHT, PACKERS, Adder, assert_same_episode, calls, favour, make_model, restless
from tools.base import ToolResult

RULES = Rules(budget=48, span={"min_steps": 1, "max_steps": 6})
QUESTIONS = [
    "Add",
    "What is the sum of 12 and 34? Check it again, then add 5678 times 9.",
    "Plan",
    "What is it?",
    "x" * 30,
]


def requests(model, sampling=Sampling(temperature=1), rules=RULES):  # noqa: B008
    return [make_request(model, question, rules, sampling, seed) for seed, question in enumerate(QUESTIONS)]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(temperature=0.9), Sampling(temperature=1.2, top_k=9, top_p=0.9, repetition_penalty=1.05)],
    ids=["greedy", "sampled", "filtered"],
)
def test_batched_equals_solo_whatever_the_batch_mates(model, sampling):
    batch = requests(restless(model), sampling)
    alone = solo(model, batch)
    spans = [thought for episode in alone for thought in episode.of_type(Thought)]
    assert len({thought.steps for thought in spans}) > 2 and {"anchor", "max_steps"} <= {span.exit for span in spans}
    strangers = requests(model, Sampling(temperature=2), Rules(budget=9))
    for settings in ({}, {"max_batch": 2, "prefill_chunk": 5}):
        mixed = together(model, [*strangers[:2], *reversed(batch), *strangers[2:]], **settings)
        for first, second in zip(reversed(mixed[2:-3]), alone, strict=True):
            assert_same_episode(first, second)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_a_tiny_cache_budget_evicts_and_recomputes_without_changing_anything(tmp_path, family):
    model = restless(make_model(tmp_path, family=family))
    batch = requests(model, rules=Rules(budget=90, span={"max_steps": 6}))
    engine = engine_for(model, cache_tokens=230, prefill_chunk=16)
    squeezed = generate(engine, batch)
    assert engine.core.hf.scheduler.evictions > 0 and not engine.core.cached
    for index, episode in enumerate(solo(model, batch)):
        assert_same_episode(squeezed[index], episode)


def test_a_group_computes_its_prompt_once(model):
    group = [make_request(restless(model), QUESTIONS[1], RULES, Sampling(temperature=1), seed) for seed in range(6)]
    engine = engine_for(model)
    episodes = generate(engine, group)
    assert len({episode.output for episode in episodes}) == 6
    # Each row feeds the prompt's last position itself, and its own last position is never fed.
    prompt = len(group[0].prompt.ids)
    assert prompt < engine.core.positions_computed <= prompt - 1 + sum(episode.kv_positions for episode in episodes)
    for first, second in zip(episodes, solo(model, group), strict=True):
        assert_same_episode(first, second)


def test_equal_ids_with_other_latents_share_no_cache(model):
    renderer = model.renderer

    def request(seed):
        latents = torch.randn(12, 32, generator=torch.Generator().manual_seed(seed))
        history = (
            renderer.prompt("Q", None),
            renderer.text([renderer.think, renderer.latent]),
            Thought(latents),
            renderer.text([7]),
        )
        return Request(renderer.follow_up("And?", 7), Rules(budget=8), history=history)

    warm = together(model, [request(0), request(1)])
    assert_same_episode(warm[1], solo(model, [request(1)])[0])
    assert warm[0].segments[-1].logprobs != pytest.approx(warm[1].segments[-1].logprobs, abs=1e-3)


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.7])
@pytest.mark.parametrize("think_guard", [True, False])
def test_replayed_logprobs_equal_sampled_ones(model, temperature, think_guard):
    rules = RULES.model_copy(update={"think_guard": think_guard})
    episodes = together(restless(model), requests(model, Sampling(temperature=temperature), rules))
    layout = model.lay_out(episodes)
    assert len(layout.latents) > 5
    sampled = torch.tensor([value for episode in episodes for text in episode.of_type(Text) for value in text.logprobs])
    torch.testing.assert_close(model.replay(layout, temperature), sampled, atol=1e-4, rtol=0)


def test_the_head_rule_exits_where_the_anchor_is_the_best_token(model):
    restless(model)
    rules = Rules(budget=60, span={"min_steps": 0, "max_steps": 0})
    episodes = together(model, requests(model, rules=rules))
    layout = model.lay_out(episodes)
    best = model.head.logits(model.hidden_of(layout)).argmax(-1)
    exits, steps = (best[layout.where(slot) - 1] == model.renderer.end_latent for slot in (Slot.EXIT, Slot.THOUGHT))
    assert len(exits) > 2 and len(steps) > 2 and exits.all() and not steps.any()


def test_the_cosine_rule_exits_when_the_next_vector_is_nearest_to_the_anchor(model):
    restless(model)
    with torch.no_grad():
        model.link.post_ln.bias += 0.45 * model.embedder.table.weight[model.renderer.end_latent]
    rules = Rules(budget=60, span={"exit_rule": "cosine", "min_steps": 0, "max_steps": 0})
    layout = model.lay_out(together(model, requests(model, rules=rules)))
    upcoming = model.think(model.hidden(model.embed(layout.ids, layout.latents), layout.lengths))
    nearest = torch.cosine_similarity(upcoming[:, None], model.embedder.table.weight, dim=-1).argmax(-1)
    exits, steps = (nearest[layout.where(slot) - 1] == model.renderer.end_latent for slot in (Slot.EXIT, Slot.THOUGHT))
    assert len(exits) > 2 and len(steps) > 2 and exits.all() and not steps.any()


@pytest.mark.parametrize(("boost", "steps", "reason"), [(99, 3, "anchor"), (-99, 7, "max_steps")])
def test_span_bounds(model, boost, steps, reason):
    favour(model, {model.renderer.think: 60, model.renderer.latent: 50, model.renderer.end_latent: boost})
    rules = Rules(budget=1 + 3 * (steps + 2), span={"min_steps": 3, "max_steps": 7})
    (episode,) = solo(model, requests(model, rules=rules)[:1])
    assert [(thought.steps, thought.exit) for thought in episode.of_type(Thought)] == [(steps, reason)] * 3
    assert (episode.text_tokens, episode.latent_steps, episode.forward_passes) == (7, 3 * steps, rules.budget)
    assert (episode.output, episode.end) == ("<think>" + "<latent></latent>" * 3, "budget")
    # However long the model thinks, the vectors keep the size of embeddings.
    sizes = model.lay_out([episode]).latents.norm(dim=1) / model.embedder.table.weight.norm(dim=1).mean()
    assert ((sizes - 1).abs() < 0.2).all()


def test_text_only_never_opens_a_span(model):
    favour(model, {model.renderer.think: 60, model.renderer.latent: 50})
    for episode in solo(model, requests(model, rules=Rules(budget=12, text_only=True))):
        assert episode.latent_steps == 0 and "<latent>" not in episode.output and "<think>" in episode.output


def test_spare_vocabulary_rows_are_never_sampled(tmp_path):
    model = make_model(tmp_path, spare_rows=20)
    favour(model, dict.fromkeys(range(model.renderer.size, len(model.head.weight)), 50))
    assert len(model.head.weight) > model.renderer.size
    layout = model.lay_out(together(model, requests(model)))
    assert layout.ids.max() < model.renderer.size


def test_a_repeating_row_ends_as_a_loop(model):
    favour(model, {50: 99})
    (episode,) = solo(model, requests(model, rules=Rules(loop_window=10))[:1])
    assert (episode.end, episode.text_tokens) == ("loop", 11)
    favour(model, {model.renderer.think: 60, model.renderer.latent: 50, model.renderer.end_latent: -99})
    with torch.no_grad():
        model.link.post_ln.weight.zero_()
        model.link.post_ln.bias.fill_(0.1)
    (episode,) = solo(model, requests(model, rules=Rules(loop_window=10))[:1])
    assert (episode.end, episode.latent_steps, episode.segments[-1].exit) == ("loop", 11, "cut")


def test_an_overlong_prompt_costs_one_episode(model):
    long, short = Agent(engine_for(model)).run_many(["x y" * 600, "x"], rules=Rules(budget=3))
    assert (long.end, long.forward_passes, short.forward_passes) == ("invalid:prompt_overflow", 0, 3)


def test_an_overlong_prompt_is_not_tokenised_to_its_end(model):
    question = "x y" * 2_000_000
    request = make_request(model, question, Rules(), Sampling(), 0)
    assert model.max_context < len(request.prompt.ids) < 20 * model.max_context and request.prompt.text == question
    assert together(model, [request])[0].end == "invalid:prompt_overflow"


def test_one_string_is_not_a_list_of_questions(model):
    with pytest.raises(InputError, match="list of questions"):
        Agent(engine_for(model)).run_many("Hi?")


def test_a_broken_model_is_an_error_not_noise(model):
    with torch.no_grad():
        model.backbone.model.norm.weight[0] = torch.nan
    with pytest.raises(RunStopped, match="not finite"):
        solo(model, requests(model)[:1])


def test_other_rows_go_on_while_a_tool_runs(trained):
    model, others_done = load_model(trained, "cpu"), threading.Event()

    class Slow(Adder):
        def __call__(self, argument):
            assert "1+2" not in argument or others_done.wait(60)
            return super().__call__(argument)

    order, engine, tools = [], engine_for(model), ToolEnvironment([Slow()], 8)
    batch = [make_request(model, row["question"], Rules(), Sampling(), 0) for row in EIGHT]
    for index, episode in engine.as_completed(run_episode(engine, tools, request) for request in batch):
        order.append(index)
        assert calls(episode) == [("python", f"<result>{EIGHT[index]['answer']}</result>", "ok")]
        if len(order) == 7:
            others_done.set()
    assert order[-1] == 0


def test_memory_lasts_through_tool_calls_and_eviction_while_waiting_changes_nothing(trained):
    model = load_model(trained, "cpu")
    batch = [make_request(model, row["question"], Rules(), Sampling(), 0) for row in EIGHT]
    engine = engine_for(model)
    (episode,) = generate(engine, batch[:1], [Adder()])
    assert episode.tool_calls == 1 and engine.core.positions_computed == episode.length - 1
    tight = engine_for(model, cache_tokens=2 * episode.length - 9)
    for first, second in zip(generate(tight, batch, [Adder()]), solo(model, batch, [Adder()]), strict=True):
        assert_same_episode(first, second)
    assert tight.core.hf.scheduler.evictions > 0


def test_a_tool_that_throws_costs_one_call(trained):
    class Broken(Adder):
        def __call__(self, argument):
            return ToolResult(str(1 // ("1+2" not in argument)))

    questions = [row["question"] for row in EIGHT[:2]]
    first, second = Agent.from_pretrained(trained, tools=[Broken()]).run_many(questions, rules=Rules(budget=80))
    assert (calls(first)[0][2], calls(second)[0][2]) == ("failed", "ok")


def test_a_conversation_computes_each_position_once_and_equals_a_cold_run(model):
    engine = engine_for(restless(model))
    chat = Agent(engine).chat(rules=RULES, sampling=Sampling(temperature=1), seed=3)
    first = chat.send("What is it?")
    pieces = []
    both = chat.send("And then?", pieces.append)
    assert first.latent_steps and both.segments[: len(first.segments)] == first.segments
    assert both.length - 2 <= engine.core.positions_computed < both.length
    assert "".join(pieces) == both.output and len(pieces) > 5
    prompt = both.segments[len(first.segments)]
    assert isinstance(prompt, Prompt)
    assert_same_episode(
        both, solo(model, [Request(prompt, RULES, Sampling(temperature=1), 4, tuple(first.segments))])[0]
    )
    with pytest.raises(InputError, match="more than the context"):
        chat.send("x y" * 600)
    assert Episode(chat.send("Still there?").segments[: len(both.segments)]).length == both.length
    chat.close()
    assert not engine.core.cached


def test_leaving_a_run_early_frees_its_rows(model):
    engine, batch = engine_for(restless(model)), [*requests(model), *requests(model, rules=Rules(budget=2))]
    run = engine.as_completed(run_episode(engine, ToolEnvironment(), request) for request in batch)
    next(run)
    assert engine.core.cached
    run.close()
    assert not engine.core.cached


@pytest.mark.parametrize("library", PACKERS)
def test_an_engine_that_forgets_uses_new_weights_in_its_large_layers(tmp_path, monkeypatch, library):
    monkeypatch.setattr("hybridlink.model.prepacked._packer", lambda _: library)
    model = make_model(tmp_path, intermediate_size=2048)
    prompts = [model.renderer.prompt(question, None) for question in ("One?", "And two?")]
    requests = [Request(prompt, Rules(budget=8, text_only=True), Sampling(temperature=1)) for prompt in prompts]
    engine = engine_for(model)
    generate(engine, requests)
    model.backbone.model.layers[0].mlp.up_proj.weight.data *= -1
    engine.core.reset_cache()
    for episode in generate(engine, requests):
        torch.testing.assert_close(
            model.replay(model.lay_out([episode]), 1).tolist(), episode.logprobs, atol=1e-4, rtol=0
        )
