"""HybridSFT and HybridRL train the lookahead link."""

import itertools
import threading
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from hybridlink.episode import Thought
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_model, read_agent_config
from hybridlink.model.layout import Slot
from hybridlink.training.lookahead import Written, cut, token_states, with_chunks
from hybridlink.training.rl.losses import Sample
from hybridlink.training.rl.setup import check_learner
from hybridlink.training.sft import trainer
from hybridlink.training.sft.examples import prepare
from hybridlink.training.sft.lookahead_losses import MERGE_CONFIDENCES, DraftLoss, MergeLoss, divergence
from hybridlink.training.sft.losses import TextLoss
from hybridlink.training.sft.teacher import Teacher
from rollout import Agent, Rules
from tests.support import learner as rl
from tests.support.sft import NO_SPAN, STAGES, seeded_metrics, settings
from tests.support.tiny import (
    EIGHT,
    assert_same_weights,
    favour,
    gold,
    make_lookahead_model,
    read_lines,
    save,
    write_rows,
)
from train_sft import train

QUESTIONS = [row["question"] for row in EIGHT]
MONTY = {"python": {"sandbox": "monty"}}
OWN_REPLIES = {
    "format_activation": {"epochs": 0},
    "hybridlink_activation": {"epochs": 2},
    "self_conditioned": {"epochs": 2},
}


def lookahead_settings(base, data, output, **changes):
    link = {"link": "lookahead", "lookahead": {"width": 32, "layers": 1}, "tokens_per_thought": 4, "span": {}}
    return settings(base, data, output, **link | changes)


def thinking(model):
    """Make a random model open spans at once, and stay in them for a while."""
    renderer = model.renderer
    favour(
        model, {renderer.think: 9, renderer.latent: 9, renderer.end_latent: 3} | dict.fromkeys(renderer.stop_ids, -9)
    )
    return model


def chunks_of(episodes):
    return [thought.chunks for episode in episodes for thought in episode.of_type(Thought)]


@pytest.mark.parametrize("confidence", [0.15, 0.4])
def test_training_cuts_a_generated_episode_into_the_chunks_that_generation_made(tmp_path, confidence):
    model = thinking(make_lookahead_model(tmp_path)).requires_grad_(False)
    episodes = rl.roll_out(model, 6, budget=30, confidence=confidence)
    assert len({size for chunks in chunks_of(episodes) for size in chunks}) > 2
    written = Written.of(model, episodes)
    offsets = torch.zeros_like(written.ids)  # The cut starts without any knowledge of the chunks.
    for _ in range(80):
        layout = model.lay_out(with_chunks(episodes, written, offsets))
        states = token_states(layout, model.replay_states(layout), written, offsets)
        offsets = cut(model, written, states, offsets, confidence)
    assert chunks_of(with_chunks(episodes, written, offsets)) == chunks_of(episodes)


def test_a_trained_model_merges_its_thoughts_and_still_thinks_in_text(lookahead):
    agent, model = Agent.from_pretrained(lookahead, tool_settings=MONTY), load_model(lookahead)
    merged, spelt = [*map(agent.run, QUESTIONS)], agent.run_many(QUESTIONS, rules=Rules(text_only=True))
    for row, ours, text in zip(EIGHT, merged, spelt, strict=True):
        expected = gold(model, row)
        assert ours.output == expected.output and text.output == gold(model, row, text_only=True).output
        assert [span.ids for span in ours.of_type(Thought)] == [span.ids for span in expected.of_type(Thought)]
        assert ours.latent_steps <= 5 < ours.merged_tokens and ours.forward_passes < 0.6 * text.kv_positions


def test_the_links_own_stage_leaves_a_plain_models_replies_as_they_were(base, eight, tmp_path):
    train(lookahead_settings(base, eight, tmp_path, stages=OWN_REPLIES, lora={"rank": 2}, system_prompt=""))
    drafter = tmp_path / "stages" / "hybridlink_activation"
    assert read_agent_config(drafter).text_only and "<think>" in read_agent_config(drafter).untrained_anchors
    assert not read_agent_config(tmp_path / "final").untrained_anchors and not (tmp_path / "stages/teacher").exists()
    before, after = (
        Agent.from_pretrained(folder, tools=[]).run_many(QUESTIONS, rules=Rules(budget=20))
        for folder in (base, drafter)
    )
    assert [episode.segments[1].ids for episode in after] == [episode.segments[1].ids for episode in before]


@pytest.fixture
def taught(tmp_path):
    """This gives a random lookahead model, its teacher, and examples with and without spans."""
    model = make_lookahead_model(tmp_path / "base")
    rows = write_rows(tmp_path / "rows.jsonl", [EIGHT[0], NO_SPAN, {"turns": EIGHT[1:3]}])
    data = prepare(lookahead_settings(tmp_path / "base", rows, tmp_path, stages=OWN_REPLIES))
    (text,) = data.for_stage("hybridlink_activation").examples
    teacher = Teacher(model, data.untrained_anchors, tmp_path / "teacher")
    teacher.read(model, [(text, row) for row in range(3)], threading.Event())
    return model, teacher, [*data.examples[0]]


def test_the_teacher_is_the_backbone_on_the_text_without_the_anchors_that_it_never_saw(taught):
    model, teacher, (example, *_) = taught
    ids = [token for token in model.lay_out([example]).ids.tolist() if token not in model.renderer.anchors]
    with torch.no_grad():
        logits = model.head.logits(model.hidden(model.embed(torch.tensor(ids)), [len(ids)]))
    logits[:, model.renderer.anchors] = -torch.inf
    start, lesson = len(example.segments[0].ids) - 1, teacher.lesson([example], model.device)
    expected = logits[start : start + 12].log_softmax(-1).topk(8)
    assert torch.equal(lesson.top_ids[:12], expected.indices)
    torch.testing.assert_close(lesson.top_logprobs[:12], expected.values)


def test_an_unchanged_backbone_pays_only_for_the_anchors_that_it_never_saw(taught):
    model, teacher, (with_spans, plain, _) = taught
    favour(model, dict.fromkeys(model.renderer.anchors, -20))  # So the anchors take no probability from the words.
    assert MergeLoss(teacher)(model, [plain]).text.abs() < 1e-3
    as_text, merged = (MergeLoss(teacher)(model, [replace(with_spans, draw=draw)]).text for draw in (0, 0.99))
    assert 4 * 22 < as_text < 4 * 32 and 8 * 22 < merged < 8 * 32  # An anchor costs about 20 + ln(400) nats.


def test_with_hard_labels_the_last_stage_has_the_cross_entropy_of_the_data(taught):
    model, teacher, (_, plain, _) = taught
    plain = replace(plain, draw=0.99)
    torch.testing.assert_close(MergeLoss(teacher, True)(model, [plain]).text, TextLoss()(model, [plain]).text)


def test_hard_labels_also_end_chunks_where_the_link_would_go_on(lookahead, eight, tmp_path):
    model, data = load_model(lookahead), prepare(lookahead_settings(lookahead, eight, tmp_path, stages=OWN_REPLIES))
    teacher = Teacher(model, data.untrained_anchors, tmp_path / "teacher")
    teacher.read(model, [(data.for_stage("hybridlink_activation").examples[0], 0)], threading.Event())
    choices = []
    model.head.register_forward_pre_hook(lambda _, arguments: choices.append(len(arguments[0])))
    examples = [replace(data.examples[0][0], draw=0.15 + index / 1000) for index in range(30)]  # All draw 0.5.
    for hard_labels, example in itertools.product((False, True, True), examples):
        MergeLoss(teacher, hard_labels)(model, [example])
    distilled, stray, again = choices[:30], choices[30:60], choices[60:]
    assert {*distilled} == {min(stray)} and max(stray) > min(stray) and again == stray


@pytest.mark.parametrize("draw", [0, 0.99], ids=["as text", "merged"])
def test_where_the_teacher_would_stop_the_student_ends_its_thought_and_answers(tmp_path, draw):
    model = make_lookahead_model(tmp_path / "base")
    renderer, row = (
        model.renderer,
        {"question": "Q", "rounds": [{"assistant": "<think><latent>123</latent></think>45"}]},
    )
    favour(model, {renderer.end_of_turn: 8})  # The teacher would stop almost anywhere.
    data = prepare(
        lookahead_settings(tmp_path / "base", write_rows(tmp_path / "a.jsonl", [row]), tmp_path, stages=OWN_REPLIES)
    )
    teacher = Teacher(model, data.untrained_anchors, tmp_path / "teacher")
    teacher.read(model, [(data.for_stage("hybridlink_activation").examples[0], 0)], threading.Event())
    targets = []
    model.head.register_forward_pre_hook(lambda _, arguments: targets.append(arguments[1][:, 0].tolist()))
    assert MergeLoss(teacher)(model, [replace(data.examples[0][0], draw=draw)]).text.isfinite()
    closer = renderer.end_latent if draw else renderer.end_think
    opening, closing = (
        ([renderer.think, renderer.latent], [closer, renderer.end_think]) if draw else ([renderer.think], [closer])
    )
    assert targets[0][:-3] == [*opening, *[closer] * 3, *closing]
    assert targets[0][-2:] == [renderer.end_of_turn] * 2
    gradient = torch.autograd.grad(
        MergeLoss(teacher)(model, [replace(data.examples[0][0], draw=draw)]).text, model.head.bias
    )
    assert gradient[0][renderer.end_of_turn] > 4  # It is unlearnt at five or more places, and kept at two.


def test_the_link_learns_not_to_write_past_a_spans_end(lookahead):
    model = load_model(lookahead).requires_grad_(False)
    episode = gold(model, EIGHT[0], system="Be brief.")
    layout = model.lay_out([episode])
    for place in layout.where(Slot.EXIT).tolist():
        state, history = model.hidden_of(layout)[place - 2], layout.ids[:place]
        assert model.link.draft(model.embedder, state[None], history[None], 1)[1] < 0.3


def test_the_divergence_is_exact_when_the_listed_tokens_leave_one_other():
    teacher, student = torch.randn(2, 5, 9, generator=torch.manual_seed(0)).log_softmax(-1)
    expected = F.kl_div(student, teacher, log_target=True, reduction="none").sum(1)
    torch.testing.assert_close(divergence(teacher[:, :8], student[:, :8]), expected)
    certain = torch.tensor([[0, -torch.inf, -torch.inf]])
    torch.testing.assert_close(divergence(certain, student[:1, [0, 0, 0]]), -student[:1, 0])


@pytest.mark.parametrize("choice", range(len(MERGE_CONFIDENCES))[:2])
def test_a_batch_may_be_split_anywhere(taught, choice):
    model, teacher, examples = taught
    examples = [replace(example, draw=choice / len(MERGE_CONFIDENCES) + 0.01) for example in examples]
    for loss in (DraftLoss(teacher, 0), MergeLoss(teacher)):
        with torch.no_grad():
            apart = sum(torch.tensor([*map(float, loss(model, [example]))]) for example in examples)
            torch.testing.assert_close(torch.tensor([*map(float, loss(model, examples))]), apart, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("stage", STAGES[1:])
def test_both_stages_resume_exactly(base, eight, tmp_path, monkeypatch, stage):
    validation = {"data": str(eight), "every": 2, "generate": False}
    changes = {"stages": OWN_REPLIES, "validation": validation, "lora": {"rank": 2}}
    train(lookahead_settings(base, eight, tmp_path / "straight", **changes))
    config = lookahead_settings(base, eight, tmp_path / "broken", save_every=1, **changes)
    save_model = trainer.save_model

    def save_until_full(model, weights, folder):
        if f"{stage}-3" in folder.name:
            raise OSError(28, "No space left on device")
        save_model(model, weights, folder)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(trainer, "save_model", save_until_full)
        train(config)
    train(config)
    assert seeded_metrics(config.output) == seeded_metrics(tmp_path / "straight")
    assert_same_weights(config.output, tmp_path / "straight", tolerance=0)


def test_a_teacher_that_is_asked_to_stop_says_so(taught, tmp_path):
    (text,) = prepare(lookahead_settings(tmp_path / "base", tmp_path / "rows.jsonl", tmp_path)).examples
    (stop := threading.Event()).set()
    with pytest.raises(RunStopped, match="the same command resumes"):
        Teacher(taught[0], (), tmp_path / "other").read(taught[0], [(text, 0)], stop)


def test_a_text_only_run_trains_a_link_that_drafts(base, eight, tmp_path):
    train(lookahead_settings(base, eight, tmp_path, text_only=True))
    agent_config = read_agent_config(tmp_path / "final")
    assert agent_config.text_only and agent_config.lookahead and agent_config.tokens_per_thought == 4
    assert {row["stage"] for row in read_lines(tmp_path / "metrics.jsonl")} == {*STAGES[:2]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pause_tokens": True}, "pause_tokens has no effect"),
        ({"stages": {"self_conditioned": {"rounds": 2}}}, "rounds has no effect"),
        ({"tokens_per_thought": 1}, "longest chunk"),
        ({"link": "paper"}, "lookahead has no effect"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        lookahead_settings("model", "data", tmp_path, **changes)


def test_a_new_link_cannot_skip_its_stage_and_rl_has_no_rounds_for_it(base, eight, lookahead, tmp_path):
    with pytest.raises(InputError, match="needs this stage"):
        prepare(lookahead_settings(base, eight, tmp_path, stages={"hybridlink_activation": {"epochs": 0}}))
    with pytest.raises(InputError, match="latent_rounds"):
        check_learner(rl.settings(latent_rounds=1), lookahead, read_agent_config(lookahead))


def test_rewards_train_merged_thoughts_and_the_link_follows_the_policy(tmp_path):
    """The reward is the share of a thought's chunks that start with an even token."""
    learner = rl.make_learner(save(make_lookahead_model(tmp_path / "base"), tmp_path / "start"), lr=5e-3)
    model, history = thinking(learner.model), []
    for _ in range(12):
        episodes = rl.roll_out(model, 8, budget=14)
        firsts = [[chunk[0] for span in each.of_type(Thought) for chunk in span.chunk_ids] for each in episodes]
        rewards = torch.tensor([sum(token % 2 == 0 for token in tokens) / 12 for tokens in firsts])
        advantages = (rewards - rewards.mean()).tolist()
        history.append(learner.update([[*map(Sample, episodes, advantages)]]) | {"reward": float(rewards.mean())})
    assert max(row["logprob_gap"] for row in history) < 1e-4
    assert history[-1]["reward"] > history[0]["reward"] + 0.1 and history[-1]["link_loss"] < history[0]["link_loss"] - 1


def test_the_policy_gradient_reaches_the_merger_and_the_links_loss_spares_the_backbone(tmp_path, monkeypatch):
    learner = rl.make_learner(save(make_lookahead_model(tmp_path / "base"), tmp_path / "start"))
    group = [*map(Sample, rl.roll_out(thinking(learner.model), 2, budget=20), (1, -1))]
    _, gradient = rl.gradient_of_update(learner, [group])
    assert gradient["link.merger.shares"].any() and gradient["link.input_proj.weight"].any()
    monkeypatch.setattr("hybridlink.training.rl.learner._FOLLOWING", 0)
    _, without = rl.gradient_of_update(learner, [group])
    assert not without["link.input_proj.weight"].any()
    torch.testing.assert_close(*({n: g for n, g in each.items() if "link." not in n} for each in (gradient, without)))
