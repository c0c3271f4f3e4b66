"""These tests check which optimizer states resume under which DeepSpeed config. test_cluster.py resumes real ones."""

import pytest

from hybridlink.errors import InputError, RunStopped
from hybridlink.training.resharding import needs_resharding, resumable
from hybridlink.training.sft.launch import needs_launcher
from hybridlink.training.sharding import choose_deepspeed
from tests.support.sft import settings
from tests.support.tiny import ROOT, assert_same_weights
from train_sft import train

SHARDS = [f"deepspeed/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
FILES = {
    None: ["optimizer.pt"],
    0: ["deepspeed/mp_rank_00_model_states.pt"],
    2: ["deepspeed/mp_rank_00_model_states.pt", *SHARDS],
    3: [*(name.replace("optim", "model") for name in SHARDS), *SHARDS],
}


def zero(stage):
    return None if stage is None else {"zero_optimization": {"stage": stage}}


def saved(folder, stage):
    for name in FILES[stage]:
        (folder / "state" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "state" / name).touch()
    return folder


@pytest.mark.parametrize(
    ("before", "after", "ranks", "expected"),
    [
        (None, None, 4, False),
        (None, 3, 4, False),
        (0, 0, 4, False),
        (2, 1, 2, False),
        (2, 2, 1, True),
        (3, 3, 2, False),
        (3, 3, 4, True),
    ],
)
def test_only_another_number_of_shards_is_converted(tmp_path, before, after, ranks, expected):
    assert needs_resharding(saved(tmp_path, before), zero(after), ranks) == expected


@pytest.mark.parametrize(("before", "after"), [(None, 0), (2, None), (2, 3), (3, 2), (0, 2)])
def test_another_layout_is_refused(tmp_path, before, after):
    with pytest.raises(InputError, match=f"{tmp_path} was saved with .* cannot be resumed with"):
        needs_resharding(saved(tmp_path, before), zero(after), 2)


def test_a_conversion_that_fails_says_why_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(RunStopped, match="exit status 1"), resumable(saved(tmp_path / "step-2", 2), zero(2), 1):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["step-2"]


@pytest.mark.parametrize("name", ["zero2", "zero3", "zero2-offload", "zero3-offload"])
def test_one_rank_takes_deepspeed_only_to_offload_or_to_go_on_from_its_state(tmp_path, name):
    path = ROOT / "configs" / "deepspeed" / f"{name}.json"
    assert bool(choose_deepspeed(path, 1, saved(tmp_path / "plain", None))) == ("offload" in name)
    assert choose_deepspeed(path, 2) == choose_deepspeed(path, 1, saved(tmp_path / "sharded", 2)) is not None


def test_sft_on_one_rank_with_a_zero_recipe_is_sft_without_deepspeed(base, eight, tmp_path):
    train(settings(base, eight, tmp_path / "plain"))
    config = settings(base, eight, tmp_path / "zero", deepspeed=ROOT / "configs/deepspeed/zero3.json")
    assert not needs_launcher(config, 1)
    train(config)
    assert_same_weights(tmp_path / "zero", tmp_path / "plain", tolerance=0)
