"""These tests cover what a HybridRL run reads and checks before it starts."""

import pytest

from hybridlink.config.loader import load_config
from hybridlink.errors import InputError
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.setup import prepare
from rollout.distributed.placement import plan_placement
from tests.support.tiny import EIGHT, ROOT, rl_settings, write_rows


def test_each_task_has_its_share_and_its_budget(trained, eight, tmp_path):
    data = [
        {"path": str(eight), "weight": 3},
        {"path": "generated", "weight": 1, "budget": 7, "span": {"max_steps": 5}},
    ]
    config = RLConfig(**rl_settings(trained, eight, tmp_path).model_dump() | {"data": data})
    drawn = prepare(config).prompts.draw(12)
    assert (
        sorted((request.rules.budget, request.rules.span.max_steps) for request in drawn)
        == [(7, 5)] * 3 + [(90, None)] * 9
    )
    assert len({seed for request in drawn for seed in request.seeds}) == 48
    resumed = prepare(config).prompts
    assert resumed.draw(5) + resumed.draw(7) == drawn


def test_settings_that_could_teach_nothing_are_refused(trained, eight, tmp_path):
    with pytest.raises(InputError, match="group_size: with 1"):
        prepare(rl_settings(trained, eight, tmp_path, group_size=1))
    with pytest.raises(InputError, match="no tool called 'search'"):
        prepare(rl_settings(trained, eight, tmp_path, reward={"bonus_tools": ["search"]}))


def test_an_odd_row_is_dropped_and_answers_that_cannot_be_scored_are_refused(trained, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [*EIGHT, {"question": "No answer?"}, *EIGHT])
    assert len(prepare(rl_settings(trained, data, tmp_path)).problems[0]) == 16
    prose = [{"question": "Why?", "answer": "because the sum of two odd numbers is always even as we all know well"}]
    with pytest.raises(InputError, match=r"prose\.jsonl"):
        prepare(rl_settings(trained, write_rows(tmp_path / "prose.jsonl", prose), tmp_path))


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "rl").glob("*.yaml")), ids=lambda path: path.stem)
def test_only_recipes_that_name_deepspeed_take_several_learners_on_a_node_with_gpus(path):
    config = load_config(RLConfig, path, [])
    assert config.deepspeed or len(plan_placement(config.rollout, config.learners, 32).learners) == 1
