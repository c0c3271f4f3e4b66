"""Each of two learner ranks checks its updates against those of a single process. See test_sharded_learner.py."""

import sys
from pathlib import Path

import pytest
import torch

from hybridlink.model import head
from hybridlink.model.checkpoint import load_model
from hybridlink.model.weights import weights_to_save
from hybridlink.training.rl.losses import Sample
from hybridlink.training.sharding import read_deepspeed_config
from tests.support.learner import make_learner, roll_out
from tests.support.ranks import LORA, sharding
from tests.support.tiny import EIGHT, gold

COMPARED = (
    "loss",
    "kl",
    "grad_norm",
    "readability_loss",
    "link_loss",
    "teacher_kl",
    "guided_fraction",
    "lr",
    "updates",
)
CASES = [
    ("dense", "zero3", {"gradient_checkpointing": True, "loss": "gspo"}),
    ("dense", "zero2-offload", {"lora": LORA, "kl": 0.1, "rollout": {"backend": "vllm"}}),
    ("trained", "zero3", {"lora": LORA, "distillation": {"max_thought_tokens": 8}}),
    ("lookahead", "zero3", {"lora": LORA}),
    ("trained", "zero2", {"gradient_checkpointing": True}),
    ("trained", "zero2-offload", {"gradient_checkpointing": True}),
    ("trained", "zero2", {"lora": LORA, "kl": 0.1, "gradient_checkpointing": True}),
    ("trained", "zero3-offload", {"lora": LORA}),
]


def check(folder, zero, changes, scratch, own):
    model = load_model(folder)
    first, second = roll_out(model, 2, 1, span={} if model.lookahead else {"exit_rule": "sampled"})
    (plain,) = roll_out(model, 1, text_only=True, budget=20)
    assert first.latent_steps and second.latent_steps
    # The three updates: one rank has no latent step; neither has one; one has no episode.
    groups = [[Sample(first, 1), Sample(plain, -1)], [Sample(plain, 0.5), Sample(plain, 0.2)], [Sample(second, -1)]]
    changes = changes | {"latent_rounds": 0 if model.lookahead else 2, "minibatches": 3, "warmup_steps": 3}
    alone, sharded = (make_learner(folder, sharding=config, **changes) for config in (None, zero))
    before = weights_to_save(alone.model, torch.float32)
    for step in (1, 2, 3):
        expected, metrics = (
            {key: value for key, value in learner.update(groups, step).items() if key in COMPARED}
            for learner in (alone, sharded)
        )
        assert metrics == pytest.approx(expected, 5e-3, 1e-5), (changes, metrics, expected)
        # Step 2 goes on from the state of one process, and step 3 from that of the two ranks.
        state = own / "alone" if step == 1 else scratch
        if step < 3:
            (alone if step == 1 else sharded).save(state, with_state=True)
            sharded = make_learner(folder, resume=state, sharding=zero, **changes)
    heldout = [gold(model, row) for row in EIGHT[:3]]
    assert sharded.heldout_loss(heldout) == pytest.approx(alone.heldout_loss(heldout), 5e-3, 1e-5)
    ours, theirs = (weights_to_save(learner.model, torch.float32) for learner in (sharded, alone))
    for names in ([*before], [name for name in before if name.startswith("hybridlink.")]):
        moved, apart = (
            torch.nn.utils.get_total_norm([other[name] - theirs[name] for name in names]) for other in (before, ours)
        )
        assert moved > 1e-3 and apart < 0.02 * moved, (moved, apart)


if __name__ == "__main__":
    trained, dense, lookahead, scratch, own = map(Path, sys.argv[1:])
    own.mkdir()
    head.CHUNK_LOGITS = 10_000  # The ranks then have different numbers of chunks.
    for number, (name, stage, changes) in enumerate(CASES):
        zero = read_deepspeed_config(sharding(own, stage))
        check(
            {"trained": trained, "dense": dense, "lookahead": lookahead}[name],
            zero,
            changes,
            scratch / f"case-{number}",
            own / f"case-{number}",
        )
    torch.distributed.destroy_process_group()  # Otherwise Gloo's threads can abort the process as Python exits.
