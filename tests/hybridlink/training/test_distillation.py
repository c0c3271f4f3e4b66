"""On-policy distillation learns from a teacher that thinks in text."""

import pytest
import torch

from hybridlink.episode import Episode, Text, Thought
from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.training.batching import MicroBatch
from hybridlink.training.rl.distillation import Teacher
from hybridlink.training.rl.losses import Sample
from hybridlink.training.rl.replay import PolicyBatch
from hybridlink.training.rl.setup import check_learner
from hybridlink.training.sft.losses import TextLoss
from tests.support.learner import make_learner, roll_out, settings
from tests.support.tiny import EIGHT, gold, make_base, make_tokenizer, save


def in_text(model):
    return [gold(model, row, text_only=True, system="Be brief.") for row in EIGHT[:3]]


@pytest.fixture(scope="module")
def teacher(trained, tmp_path_factory):
    """The teacher knows three of the sums with their thoughts written out."""
    model = load_model(trained)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(50):
        model(TextLoss(), in_text(model)).text.backward()
        optimizer.step()
        optimizer.zero_grad()
    return save(model, tmp_path_factory.mktemp("teacher") / "model")


@pytest.fixture(scope="module")
def episodes(trained):
    """Each has two spans around a call."""
    return roll_out(load_model(trained), 3, temperature=0, span={"exit_rule": "sampled"})


def make_teacher(folder, **distillation):
    return Teacher(load_model(folder), settings(distillation=distillation))


def test_the_teacher_reads_the_students_text_around_thoughts_of_its_own(teacher, episodes):
    model, guide = load_model(teacher), make_teacher(teacher)
    thoughts = guide.think_through([*episodes, *episodes])
    assert len(thoughts) == 6
    for episode, written in zip(episodes, in_text(model), strict=True):
        view = guide.view(episode, thoughts)
        seen, expected = (model.lay_out([version]).ids.tolist() for version in (Episode(view.segments), written))
        assert model.renderer.decode(seen) == model.renderer.decode(expected)
        choices = [
            token
            for part in episode.segments
            if isinstance(part, Text | Thought)
            for token in (part.ids if isinstance(part, Text) else [None] * len(part.logprobs))
        ]
        assert None in choices
        assert view.places == [
            place for place, token in enumerate(choices) if token not in (None, model.renderer.latent)
        ]


def test_a_tokens_advantage_grows_by_the_teachers_log_prob_less_its_own(teacher, episodes):
    model, guide = load_model(teacher), make_teacher(teacher, weight=0.5)
    batch = PolicyBatch(MicroBatch([Sample(episode, 2) for episode in episodes], 1.0), model.device)
    kl, guided, tokens = guide.guide([batch]).tolist()
    expected, thoughts = [], guide.think_through(episodes)
    for episode in episodes:
        view, own = guide.view(episode, thoughts), torch.full([len(episode.logprobs)], 2.0)
        scores = model.replay(model.lay_out([Episode(view.segments)]), 1.4)
        own[view.places] += 0.5 * (scores - torch.tensor(episode.logprobs)[view.places])
        expected.append(own)
    torch.testing.assert_close(batch.advantages, torch.cat(expected), atol=1e-4, rtol=0)
    assert kl == pytest.approx((2 - batch.advantages).sum().item() / 0.5, 1e-3)
    assert (guided, tokens) == (sum(episode.sampled_tokens - 2 for episode in episodes), len(batch.rollout_logprobs))


def test_text_after_an_unfinished_thought_or_past_the_teachers_context_is_not_guided(teacher, episodes):
    before_span = [*range(len(episodes[0].segments[1].ids) - 1)]
    brief = make_teacher(teacher, max_thought_tokens=2)
    assert brief.view(episodes[0], brief.think_through(episodes)).places == before_span
    model = load_model(teacher)
    for room, expected in [(0, []), (len(before_span) + 2, before_span)]:
        model.max_context = len(episodes[0].segments[0].ids) + room
        short = Teacher(model, settings(distillation={}))
        assert short.view(episodes[0], short.think_through(episodes)).places == expected


@pytest.mark.parametrize("changes", [{}, {"latent_rounds": 1, "loss": "gspo"}])
def test_groups_with_equal_rewards_bring_the_student_nearer_to_the_teacher(trained, teacher, changes):
    learner = make_learner(trained, distillation={"teacher": str(teacher)}, lr=2e-4, **changes)
    guide, sampled = make_teacher(teacher), roll_out(learner.model, 3)
    batch = PolicyBatch(MicroBatch([Sample(episode, 0) for episode in sampled], 1.0), learner.model.device)
    kl, guided, _ = guide.guide([batch]).tolist()
    metrics = learner.update([[Sample(episode, 0) for episode in sampled]])
    assert metrics["updates"] == 1 and metrics["teacher_kl"] == pytest.approx(kl / guided, 1e-4)
    change = learner.model.replay(learner.model.lay_out(sampled), 1.4) - batch.rollout_logprobs
    worst = batch.advantages.argmin()
    assert change[worst] < -0.01 and (change * batch.advantages).sum() > 0


def test_the_default_teacher_is_the_starting_model_and_stays_so(teacher):
    learner = make_learner(teacher, distillation={}, kl=0.1, lr=1e-3)
    sampled = roll_out(learner.model, 3, text_only=True)
    neutral = [[Sample(episode, 0) for episode in sampled]]
    learner.update([[Sample(sampled[0], -1)]])
    metrics = learner.update(neutral)
    assert metrics["logprob_gap"] > 0.01 and abs(metrics["teacher_kl"]) < 1e-5 and metrics["guided_fraction"] == 1


def test_a_teacher_needs_the_students_vocabulary(trained, base, episodes, tmp_path):
    def check(teacher, **agent):
        check_learner(settings(trained, distillation={"teacher": teacher}), trained, AgentConfig(**agent))

    check(str(base))  # A plain model gets the anchors that it lacks.
    learner = make_learner(trained, distillation={"teacher": str(base), "max_thought_tokens": 3})
    assert learner.update([[Sample(episodes[0], 0)]])["teacher_kl"] > 1
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["other"])
    tokenizer.save_pretrained(make_base(tmp_path))
    with pytest.raises(InputError, match="has another vocabulary"):
        check(str(tmp_path))
    with pytest.raises(InputError, match="no such folder"):
        check(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="its own teacher"):
        check(None, text_only=True)
