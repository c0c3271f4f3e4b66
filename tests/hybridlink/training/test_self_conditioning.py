"""These tests cover self-conditioning in several rounds, and the control with pause tokens."""

import dataclasses

import pytest
import torch

from hybridlink.data.chunks import condense
from hybridlink.episode import Episode, Thought
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.layout import Slot
from hybridlink.training.rounds import think_in_rounds
from hybridlink.training.sft.losses import JointLoss, PauseLoss, TextLoss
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
    return inputs


@pytest.mark.parametrize(("family", "rounds"), [("llama", 1), ("llama", 3), ("gemma2", 3), ("bloom", 3)])
def test_rounds_give_the_vectors_and_gradients_of_whole_passes(tmp_path, family, rounds):
    model = make_model(tmp_path, family=family)
    layout = model.lay_out(dense_episodes(model))
    results = [way(model, layout, model.with_chunks(layout), rounds) for way in (think_in_rounds, whole_passes)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(gradients(each.sin().sum(), model) for each in results), atol=1e-4, rtol=1e-3)


def test_as_many_rounds_as_steps_give_the_thoughts_of_generation(dense):
    (episode,) = Agent.from_pretrained(dense).run_many([EIGHT[0]["question"]])
    model = load_model(dense)
    layout = model.lay_out(condense([gold(model, EIGHT[0], system="Be brief.")], model.renderer, 3))
    generated = model.lay_out([episode]).latents
    inputs = [think_in_rounds(model, layout, model.with_chunks(layout), rounds) for rounds in (1, 3)]
    errors = [(each[layout.where(Slot.THOUGHT)] - generated).abs().max() for each in inputs]
    assert episode.latent_steps == 3 and errors[1] < 1e-4 < errors[0]


@pytest.mark.parametrize("loss", [JointLoss(3, 0), JointLoss(3, 2), PauseLoss()], ids=["gold", "rounds", "pause"])
def test_a_batch_may_be_split_anywhere_and_no_value_is_read_from_the_device(model, loss):
    episodes = dense_episodes(model)
    with torch.no_grad():
        apart = sum(torch.tensor([*map(float, loss(model, [episode]))]) for episode in episodes)
        torch.testing.assert_close(torch.tensor([*map(float, loss(model, episodes))]), apart)
    assert all(gradient.is_meta for gradient in gradients(total(loss, model.to("meta"), episodes), model))


@pytest.mark.parametrize("loss", [TextLoss(), JointLoss(3, 0), PauseLoss()], ids=["text", "dense", "pause"])
def test_shared_prefixes_save_positions_and_change_no_gradient(model, loss):
    """The last two rows differ only inside a chunk, where the layout's ids do not show it."""
    twin = {"question": "Q", "rounds": [{"assistant": "<think><latent>1;243;5</latent></think>7"}]}
    episodes, positions = dense_episodes(model, [EIGHT[0], ONE_SPAN, twin]), []
    model.backbone.base_model.norm.register_forward_hook(lambda _, __, output: positions.append(output.size(1)))
    shared = total(loss, model, episodes)
    model.shares_prefixes = False
    apart = total(loss, model, episodes)
    torch.testing.assert_close(gradients(shared, model), gradients(apart, model), atol=1e-5, rtol=1e-4)
    assert positions[0] < positions[1] == sum(episode.length for episode in episodes)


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
    latents = torch.cat([thought.latents for episode in episodes for thought in episode.of_type(Thought)])
    start = load_model(trained)
    moved = (latents[0] - start.embed(torch.tensor([start.renderer.latent]))[0]).abs().max()
    assert len(latents) > 3 and len(latents.unique(dim=0)) == 1 and 0 < moved < 1e-2
    assert load_model(tmp_path).link.is_pause and not start.link.is_pause


def test_a_run_logs_its_terms_and_gives_the_link_its_own_rate(dense, eight, tmp_path):
    second = {"lr": 1e-9, "link_lr": 1e-2}
    last = {"rounds": 2, "lr": 1e-9, "link_lr": 1e-9}
    stages = {"format_activation": {"epochs": 0}, "hybridlink_activation": second, "self_conditioned": last}
    train(settings(dense, eight, tmp_path, tokens_per_thought=3, gradient_checkpointing=True, stages=stages))
    row = read_lines(tmp_path / "metrics.jsonl")[-1]
    names = ("text", "link", "decoder")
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
