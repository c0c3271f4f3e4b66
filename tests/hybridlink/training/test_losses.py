"""The policy losses agree with TRL's own code and hand-computed values."""

import math

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

from hybridlink.config.generation import Rules
from hybridlink.config.loader import load_config
from hybridlink.episode import Episode, Observation, Prompt, Text, Thought
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from hybridlink.training.rl import losses
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.losses import Sample
from tests.support.learner import make_learner, roll_out, settings

LENGTHS, ADVANTAGES, BUDGET = [9, 3, 12, 6, 7, 5], [1.3, -0.4, -1.1, 0.8, 0.0, 0.5], 20
TRL_GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
# Ours, and the same in TRL's words. Its `delta` is the dual clip.
SAME = {
    "grpo": ({}, {"loss_type": "dapo", "delta": 3}),
    "grpo by episode": (
        {"grpo": {"average": "episode"}, "clip": 0.1},
        {"loss_type": "grpo", "delta": 3, "epsilon": 0.1},
    ),
    "dapo": ({"loss": "dapo", "dual_clip": 2}, {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 2}),
    "dr_grpo": ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo", "delta": 3}),
    "gspo": ({"loss": "gspo"}, {**TRL_GSPO, "epsilon": 3e-4, "epsilon_high": 4e-4}),
    "wide gspo": (
        {"loss": "gspo", "gspo": {"clip_low": 0.1, "clip_high": 0.3}},
        {**TRL_GSPO, "epsilon": 0.1, "epsilon_high": 0.3},
    ),
    "cispo": ({"loss": "cispo", "cispo": {"max_ratio": 1.5}}, {"loss_type": "cispo", "epsilon_high": 1.5}),
}


def text_episode(tokens, end="eos"):
    return Episode([Prompt([1], ""), Text([1] * tokens, "", [-1.0] * tokens)], end)


def trl_loss(base, folder, options, logprobs, old, mask):
    """Return a real trainer's loss and clip fraction, with only the model's log-probs given."""
    sizes = {"per_device_train_batch_size": len(mask), "num_generations": 2, "max_completion_length": BUDGET}
    arguments = GRPOConfig(str(folder), use_cpu=True, bf16=False, beta=0, report_to=[], **sizes, **options)

    class Given(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *_, **__):
            return logprobs, torch.zeros_like(logprobs), None

    trainer = Given(str(base), lambda **_: [], arguments, Dataset.from_dict({"prompt": ["?"]}))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask.long())
    inputs |= {"advantages": torch.tensor(ADVANTAGES), "old_per_token_logps": old, "num_items_in_batch": mask.sum()}
    loss = trainer.compute_loss(trainer.model, inputs)
    logged = trainer._metrics["train"]
    return loss, (logged["clip_ratio/region_mean"] or logged["cispo_clip_ratio"])[0]


@pytest.mark.parametrize(("ours", "theirs"), SAME.values(), ids=SAME)
def test_the_learners_loss_and_gradient_equal_trls(trained, base, tmp_path, ours, theirs):
    torch.manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    old = -3 - torch.rand(mask.shape)
    logprobs = (old + 0.8 * torch.randn(mask.shape)).requires_grad_()
    expected, clip_fraction = trl_loss(base, tmp_path, theirs, logprobs, old, mask)
    (gradient,) = torch.autograd.grad(expected, logprobs)

    # Each episode's prompt holds its row, and the episodes go through the learner in several micro-batches.
    episodes = [
        Episode([Prompt([row], ""), Text([1] * size, "", old[row, :size].tolist())]) for row, size in enumerate(LENGTHS)
    ]

    def given(_, batch, loss_of):
        own = [logprobs[episode.segments[0].ids[0], : episode.sampled_tokens] for episode in batch.episodes]
        return loss_of(torch.cat(own), slice(None)), None

    learner = make_learner(trained, rules={"budget": BUDGET}, micro_batch_tokens=20, **ours)
    learner._forward, learner._logprobs = given, lambda batch, rounds: batch.rollout_logprobs
    metrics = learner.update([[Sample(*pair) for pair in zip(episodes, ADVANTAGES, strict=True)]])
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-6) and gradient.any()
    torch.testing.assert_close(logprobs.grad, gradient)
    assert metrics["clip_fraction"] > 0
    if ours.get("loss") != "gspo":  # There TRL counts episodes, and we count their tokens.
        assert metrics["clip_fraction"] == pytest.approx(clip_fraction)


def test_gspo_clips_whole_episodes():
    logprobs = torch.tensor([4.0, 1, 0.5, 2, 1.1]).log()  # The geometric means are 2, 1 and 1.1.
    tokens = losses.Tokens(logprobs, torch.zeros(5), torch.tensor([1.0, 1, -1, -1, 2]), torch.tensor([0, 0, 1, 1, 2]))
    value, clipped = losses.episode_clip(tokens, 0.2, 0.2)
    assert value.tolist() == pytest.approx([1.2, 1.2, -1, -1, 2.2]) and clipped.tolist() == [1, 1, 0, 0, 0]


def advantages_of(episodes, rewards, **changes):
    samples = losses.policy_loss(settings(**changes)).samples(episodes, rewards, Rules(budget=100))
    return [sample.advantage for sample in samples]


def test_dr_grpo_centres_rewards_without_scaling_them():
    episodes = [text_episode(5)] * 4
    assert advantages_of(episodes, [4, 0, 0, 0], loss="dr_grpo") == [3, -1, -1, -1]
    assert advantages_of(episodes, [4, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages_of(episodes[:3], [0.1] * 3, loss="dr_grpo") == [0] * 3


def test_dapos_length_penalty_equals_trls_and_counts_what_the_budget_counts():
    sizes = [1, 80, 81, 90, 100, 130]
    expected = get_soft_overlong_punishment(100, 20)([[1] * size for size in sizes])
    ours = [-losses.overlong_penalty(text_episode(size), Rules(budget=100), 0.2) for size in sizes]
    assert ours == pytest.approx(expected)

    turn = [*text_episode(70).segments, Thought(torch.zeros(14, 2)), Observation([1] * 10, "", "python")]
    two_turns = Episode([*turn, *text_episode(60).segments])
    assert losses.overlong_penalty(two_turns, Rules(budget=100), 0.2) == pytest.approx(0.25)
    assert losses.overlong_penalty(two_turns, Rules(budget=100, count_tool_tokens=True), 0.2) == pytest.approx(0.75)


def test_dapo_shapes_or_masks_overlong_episodes():
    episodes = [text_episode(10), text_episode(90), text_episode(100, "budget")]
    assert advantages_of(episodes, [1, 1, 1], loss="dapo") == pytest.approx([1, 0, -1], abs=1e-5)
    masking = {"loss": "dapo", "dapo": {"overlong_buffer": 0, "mask_truncated": True}}
    assert advantages_of(episodes, [1, 1, 1], **masking) == [0, 0]
    assert advantages_of(episodes, [2, 1, 0], **masking) == pytest.approx([1, 0], abs=1e-5)


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo", "gspo", "cispo"])
def test_each_loss_makes_the_better_episode_likelier(trained, name):
    # An episode that the model knows by heart has almost no gradient, so these are the two least likely.
    good, bad, *_ = sorted(roll_out(load_model(trained), 8), key=lambda episode: sum(episode.logprobs))
    learner = make_learner(trained, loss=name, minibatches=2)
    assert learner.update([[], [Sample(good, 1), Sample(bad, -1)], []])["updates"] == 1  # Two groups are wholly masked.
    model = learner.model
    gains = [
        model.replay(model.lay_out([episode]), 1.4).sum().item() - math.fsum(episode.logprobs)
        for episode in (good, bad)
    ]
    assert gains[0] > gains[1] + 0.01


def test_a_loss_is_picked_by_its_plain_name_and_refuses_the_settings_of_another(tmp_path):
    (path := tmp_path / "rl.yaml").write_text("{model: m, data: d, output: o, loss: dapo, clip: 0.1}")
    config = load_config(RLConfig, path, ["--dapo.clip-high", "0.5"])
    assert losses.policy_loss(config.learner_settings).objective.keywords == {"low": 0.1, "high": 0.5, "dual_clip": 3}
    assert RLConfig(**config.model_dump()) == config
    assert load_config(RLConfig, path, ["--loss", "dr_grpo"]).loss == "dr_grpo"
    for flags, message in [
        (["--loss", "ppo"], "'grpo', 'dapo', 'dr_grpo', 'gspo' or 'cispo'"),
        (["--loss", "gspo"], "clip has no effect with `loss: gspo`"),
        (["--cispo.max_ratio", "2"], "cispo has no effect with `loss: dapo`"),
    ]:
        with pytest.raises(InputError, match=message):
            load_config(RLConfig, path, flags)
