"""Self-conditioning in several rounds, self-distillation, and the control with pause tokens."""

import dataclasses
import gc

import pytest
import torch
from torch.nn import functional as F

from hybridlink.data.chunks import condense
from hybridlink.episode import Episode, Thought
from hybridlink.model import rounds
from hybridlink.model.checkpoint import load_model
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.layout import Slot
from hybridlink.training.sft.losses import DenseLoss, PauseLoss, SelfConditionedLoss, TextLoss
from hybridlink.training.sft.self_distillation import SelfDistillationLoss
from rollout import Agent, Rules
from tests.support.sft import NO_SPAN, gradients, settings, total
from tests.support.tiny import EIGHT, gold, make_model, read_lines
from train_sft import train

ONE_SPAN = {"question": "Q", "rounds": [{"assistant": "<think><latent>1;234;5</latent></think>7"}]}


def dense_episodes(model, rows=(EIGHT[0], NO_SPAN, ONE_SPAN)):
    model.adopt(AgentConfig(tokens_per_thought=3))
    return condense([gold(model, row) for row in rows], model.renderer, 3)


def whole_passes(model, layout, inputs, count):
    steps = layout.where(Slot.THOUGHT)
    for _ in range(count):
        inputs = inputs.index_put((steps,), model.link(model.hidden(inputs, layout.lengths)[steps - 1]))
    return model.hidden(inputs, layout.lengths)


@pytest.mark.parametrize(
    ("family", "checkpointing"), [("llama", False), ("qwen3", True), ("gemma2", False), ("bloom", False)]
)
def test_rounds_on_a_shared_prefix_give_the_loss_and_gradients_of_whole_passes(tmp_path, family, checkpointing):
    model = make_model(tmp_path, family=family)
    episodes, loss = dense_episodes(model), DenseLoss(3, True, rounds=3)
    layout = model.lay_out(episodes)
    inputs = loss.inputs(model, layout)
    terms = loss.terms(model, layout, inputs, whole_passes(model, layout, inputs, 3))
    expected = sum(value / max(count, 1) for value, count in zip(terms, loss.counts(episodes), strict=True))
    expected_gradients = gradients(expected, model)
    if checkpointing:
        model.train().backbone.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    ours = total(loss, model, episodes)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(ours, model), expected_gradients, atol=1e-4, rtol=1e-3)
    del ours
    gc.collect()
    assert not any(type(one) is rounds._Keeping for one in gc.get_objects())  # or every update would leak its keys


def test_as_many_rounds_as_steps_give_the_thoughts_of_generation(dense):
    (episode,) = Agent.from_pretrained(dense).run_many([EIGHT[0]["question"]])
    model = load_model(dense)
    layout = model.lay_out(condense([gold(model, EIGHT[0], system="Be brief.")], model.renderer, 3))
    inputs, generated = DenseLoss(3, True).inputs(model, layout), model.hidden_of(model.lay_out([episode]))
    errors = [(rounds.self_condition(model, layout, inputs, count) - generated).abs().max() for count in (1, 3)]
    assert episode.latent_steps == 3 and errors[1] < 1e-4 < errors[0]


def test_further_rounds_do_not_run_the_prompt_again(model):
    episodes, sizes = dense_episodes(model, [ONE_SPAN]), []
    model.backbone.model.norm.register_forward_hook(lambda _, __, output: sizes.append(output.size(1)))
    DenseLoss(3, True, rounds=3)(model, episodes)
    assert sizes[1:4] == [episodes[0].latent_steps - 1] * 3 and sizes[0] + sizes[4] == episodes[0].length


def test_self_distillation_equals_hand_computed_values(model):
    (episode,), spelt = dense_episodes(model, [ONE_SPAN]), gold(model, ONE_SPAN)
    student = DenseLoss(3, True)
    layout = model.lay_out([episode])
    inputs, steps = student.inputs(model, layout), layout.where(Slot.THOUGHT)
    inputs = inputs.index_put((steps,), model.link(model.hidden(inputs, layout.lengths)[steps - 1]))
    stock = model.backbone.model
    ends = []  # of each layer: the states that predict `</think>`, the answer and the end of the turn
    hooks = [
        one.register_forward_hook(lambda *call: ends.append(call[2][0, -4:-1])) for one in (stock.layers[0], stock.norm)
    ]
    model.hidden(inputs, layout.lengths)
    model.hidden(model.embed(model.lay_out([spelt]).ids), [spelt.length])
    for hook in hooks:
        hook.remove()
    own, target = torch.stack(ends[:2]), torch.stack(ends[2:]).detach()
    distance = (F.smooth_l1_loss(own, target, reduction="none") / target.std(-1, correction=0, keepdim=True)).mean()
    expected = total(student, model, [episode]) + total(TextLoss(), model, [spelt]) + 2 * distance
    ours = total(SelfDistillationLoss(student, 2), model, [episode])
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(ours, model), gradients(expected, model), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "loss",
    [
        SelfConditionedLoss(2),
        SelfDistillationLoss(SelfConditionedLoss(), 1),
        SelfDistillationLoss(DenseLoss(3, True, 2), 1),
        PauseLoss(),
    ],
    ids=["rounds", "distillation", "both, dense", "pause"],
)
def test_a_batch_may_be_split_anywhere_and_no_value_is_read_from_the_device(model, loss):
    episodes = dense_episodes(model)
    with torch.no_grad():
        apart = sum(torch.tensor([*map(float, loss(model, [one]))]) for one in episodes)
        torch.testing.assert_close(torch.tensor([*map(float, loss(model, episodes))]), apart)
    assert all(gradient.is_meta for gradient in gradients(total(loss, model.to("meta"), episodes), model))


@pytest.mark.parametrize("loss", [TextLoss(), DenseLoss(3, False), PauseLoss()], ids=["text", "dense", "pause"])
def test_shared_prefixes_save_positions_and_change_no_gradient(model, loss):
    """The last two rows differ only inside a chunk, where the layout's ids do not show it."""
    twin = {"question": "Q", "rounds": [{"assistant": "<think><latent>1;243;5</latent></think>7"}]}
    episodes, positions = dense_episodes(model, [EIGHT[0], ONE_SPAN, twin]), []
    model.backbone.base_model.norm.register_forward_hook(lambda _, __, output: positions.append(output.size(1)))
    apart, shared = (total(dataclasses.replace(loss, shares_prefixes=own), model, episodes) for own in (False, True))
    torch.testing.assert_close(gradients(shared, model), gradients(apart, model), atol=1e-5, rtol=1e-4)
    assert positions[1] < positions[0] == sum(episode.length for episode in episodes)


def test_the_pause_loss_knows_nothing_of_a_spans_words(model):
    (episode,) = dense_episodes(model, [ONE_SPAN])
    other = [
        dataclasses.replace(part, ids=part.ids[::-1]) if isinstance(part, Thought) else part
        for part in episode.segments
    ]
    assert total(PauseLoss(), model, [episode]) == total(PauseLoss(), model, [Episode(other)])


def test_a_pause_control_thinks_one_learnt_vector(trained, eight, tmp_path):
    stages = {"format_activation": {"epochs": 0}, "hybridlink_activation": {"epochs": 2, "lr": 1e-4}}
    train(settings(trained, eight, tmp_path, pause_tokens=True, tokens_per_thought=3, stages=stages))
    episodes = Agent.from_pretrained(tmp_path).run_many([row["question"] for row in EIGHT[:2]], rules=Rules(budget=12))
    latents = torch.cat([thought.latents for one in episodes for thought in one.of_type(Thought)])
    start = load_model(trained)
    moved = (latents[0] - start.embed(torch.tensor([start.renderer.latent]))[0]).abs().max()
    assert len(latents) > 3 and len(latents.unique(dim=0)) == 1 and 0 < moved < 1e-2
    assert load_model(tmp_path).link.is_pause and not start.link.is_pause


def test_a_run_logs_the_new_terms_and_gives_the_link_its_own_rate(dense, eight, tmp_path):
    second = {"lr": 1e-9, "link_lr": 1e-2}
    last = {"rounds": 2, "self_distillation": 1, "lr": 1e-9, "link_lr": 1e-9}
    stages = {"format_activation": {"epochs": 0}, "hybridlink_activation": second, "self_conditioned": last}
    train(settings(dense, eight, tmp_path, tokens_per_thought=3, gradient_checkpointing=True, stages=stages))
    row = read_lines(tmp_path / "metrics.jsonl")[-1]
    names = ("text", "link", "decoder", "teacher", "distillation")
    assert row["loss"] == pytest.approx(sum(row[f"{name}_loss"] for name in names), rel=1e-3)
    before, after = load_model(dense), load_model(tmp_path)
    torch.testing.assert_close(after.head.weight, before.head.weight)
    assert (after.link.proj1.weight - before.link.proj1.weight).abs().max() > 1e-3


@pytest.mark.parametrize(
    "changes",
    [{"text_only": True, "pause_tokens": True}, {"pause_tokens": True, "stages": {"self_conditioned": {"rounds": 2}}}],
)
def test_settings_that_would_be_ignored_are_refused(tmp_path, changes):
    with pytest.raises(ValueError, match="pause_tokens"):
        settings("model", "data", tmp_path, **changes)
