"""One checkpoint with several densities, and chunks chosen by surprisal."""

import json
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

from hybridlink.data.chunks import chunk_sizes, starts_by_equation, starts_by_surprisal, surprisal_threshold
from hybridlink.episode import Thought
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.checkpoint import load_model
from hybridlink.model.hybrid import AgentConfig
from hybridlink.training.rl.setup import prepare as prepare_rl
from hybridlink.training.sft.examples import plan_updates, prepare
from hybridlink.training.sft.rechunking import by_rule
from hybridlink.training.sft.surprisal import by_surprisal
from rollout import Agent, Rules, Sampling
from rollout.agent import make_request
from tests.support.sft import NO_SPAN, STAGES, seeded_metrics, settings
from tests.support.tiny import EIGHT, gold, hybridlink, read_lines, rl_settings, write_rows
from train_sft import train

ROW = {"question": "Q", "rounds": [{"assistant": "<think><latent> check it again</latent></think>7"}], "answer": "7"}
DIAL = {"tokens_per_thought": 3, "densities": "3,1", "span": {"min_steps": 1, "max_steps": 20}}


@pytest.fixture(scope="module")
def dial(tmp_path_factory, dense):
    folder = tmp_path_factory.mktemp("dial")
    stages = {
        "format_activation": {"epochs": 0},
        "hybridlink_activation": {"epochs": 240, "lr": 4e-3},
        "self_conditioned": {"epochs": 10, "lr": 1e-4, "rounds": 2},
    }
    train(settings(dense, write_rows(folder / "row.jsonl", [ROW]), folder, stages=stages, batch_size=2, **DIAL))
    return folder / "final"


def test_a_request_picks_the_density(dial, dense, cli):
    agent = Agent.from_pretrained(dial)
    episodes = [agent.run("Q", rules=Rules(density=density, budget=20)) for density in (None, 1, 3)]
    assert [(one.latent_steps, one.output[-1]) for one in episodes] == [(3, "7"), (3, "7"), (1, "7")]
    task = ["--task", "math", "--data", dial.parent / "row.jsonl", "--budget", 20]
    cli("eval", "--model", dial, *task, "--density", 3, "--out", dial.parent / "eval")
    assert [(one["latent_steps"], one["score"]) for one in read_lines(dial.parent / "eval/episodes.jsonl")] == [(1, 1)]
    assert "this model has 1, 3, and not 2" in cli("ask", "--model", dial, "--density", 2, "Q", ok=False)
    assert "no choice" in cli("ask", "--model", dense, "--density", 3, "Q", ok=False)


def test_only_a_checkpoint_with_densities_needs_the_newer_format(dial, model, tmp_path, cli, dense):
    cli("export", "--model", dense, "--out", tmp_path / "plain")
    new, old = (json.loads((folder / "hybridlink.json").read_text()) for folder in (dial, tmp_path / "plain"))
    assert (new["format_version"], new["densities"]) == (2, [1, 3])
    assert old["format_version"] == 1 and "densities" not in old


def test_an_export_takes_the_density_in_its_chat_template(dial, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    cli("export", "--model", dial, "--out", tmp_path / "out")
    ours, tokenizer = load_model(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)

    def ids(system, density):
        messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": "Q"}]
        theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, density=density)["input_ids"]
        assert theirs == make_request(ours, messages, Rules(density=density), Sampling(), 0).prompt.ids
        return theirs

    for system in ("Own.", "", "Thought density: 3\nOwn."):
        assert ids(system, 1) != ids(system, 3) and ids(system, None) == ids(system, 3 if "3" in system else 1)
    for density, steps in ((None, 3), (3, 1)):
        generated = stock.generate(torch.tensor([ids(None, density)]), max_new_tokens=20, do_sample=False)
        assert generated[0].tolist().count(ours.renderer.latent) == 1 + steps
    with pytest.raises(Exception, match=r"one of \[1, 3\]"):
        ids(None, 2)
    assert "density=3" in (tmp_path / "out" / "README.md").read_text()


def test_rl_takes_a_density_for_each_source_and_checks_it_at_once(dial, tmp_path):
    data = str(dial.parent / "row.jsonl")
    config = rl_settings(dial, data, tmp_path, validation={"data": data, "rules": {"density": 3}})
    config = type(config)(**config.model_dump() | {"data": [data, {"path": data, "density": 3}]})
    assert [task.rules(config.rules).density for task in config.data] == [None, 3]
    assert "Thought density: 3" in load_model(dial).renderer.decode(
        prepare_rl(config).heldout_episodes[0].segments[0].ids
    )
    with pytest.raises(InputError, match="and not 2"):
        prepare_rl(rl_settings(dial, data, tmp_path, rules={"density": 2}))


def test_the_densities_take_turns_and_every_row_meets_each(base, eight, tmp_path):
    stages = {"hybridlink_activation": {"epochs": 3}}
    config = settings(base, eight, tmp_path, stages=stages, **DIAL | {"densities": [1, 2, 3]})
    updates = plan_updates(prepare(config).for_stage("hybridlink_activation").examples, config, "hybridlink_activation")
    draws = [draw for update in updates.draws for draw in update]
    assert len(draws) == len({*draws}) == 24 and sorted(Counter(part for part, _ in draws[:8]).values()) == [2, 3, 3]
    assert {episode.latent_steps for update in updates for episode in update} == {9, 6, 3}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"densities": [2, 4]}, "density of 4 needs tokens_per_thought"),
        ({"chunking": "surprisal"}, "needs `densities`"),
        ({"densities": 1, "text_only": True}, "text_only"),
        ({"chunking": "digit", "text_only": True}, "text_only"),
        ({"chunking": "equation", "text_only": True}, "`chunking: equation` needs"),
    ],
)
def test_densities_that_cannot_be_taught_are_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        settings("model", "data", tmp_path, tokens_per_thought=3, **changes)


def test_a_system_prompt_is_left_alone_without_densities():
    assert AgentConfig().with_density("Thought density: 3", None) == "Thought density: 3"


def test_a_chunk_starts_at_a_hard_token_and_runs_through_the_easy_ones():
    surprisals = np.array([np.inf, 0.1, 0.2, 5, 0, 0, 0, 0, np.inf, 3, 0.3, 0.1], np.float32)
    starts = starts_by_surprisal(surprisals, surprisal_threshold(surprisals, 3), limit=4)
    assert np.flatnonzero(starts).tolist() == [0, 3, 7, 8, 9]


@given(st.lists(st.sampled_from([0, 0.5, 2, np.inf])), st.integers(1, 6), st.integers(1, 6))
def test_no_chunk_is_too_long_or_crosses_into_another_span(rest, density, limit):
    surprisals = np.array([np.inf, *rest], np.float32)
    starts = starts_by_surprisal(surprisals, surprisal_threshold(surprisals, density), limit)
    assert starts[np.isinf(surprisals)].all() and np.diff(np.flatnonzero(starts), append=len(starts)).max() <= limit
    assert density > 1 or starts.all()


def test_the_examples_are_cut_where_the_model_is_surprised_and_it_is_asked_once(trained, tmp_path):
    rows = str(write_rows(tmp_path / "rows.jsonl", [*EIGHT[:3], NO_SPAN, *EIGHT[3:]]))
    changes = {"chunking": "surprisal", "densities": [2, 3], "tokens_per_thought": 6, "validation": {"data": rows}}
    config, model, stop = settings(trained, rows, tmp_path, **changes), load_model(trained), threading.Event()
    stop.set()
    with pytest.raises(RunStopped, match="resumes"):
        by_surprisal(prepare(config), model, config, tmp_path, stop)
    data = by_surprisal(prepare(config), model, config, tmp_path, threading.Event()).for_stage("self_conditioned")

    stock, surprisals = AutoModelForCausalLM.from_pretrained(trained).requires_grad_(False), []
    for row in EIGHT:
        layout = model.lay_out([gold(model, row, system="Thought density: 2\nBe brief.")])
        logits = stock(layout.ids[None]).logits[0, :-1, : model.renderer.size]
        surprisals += torch.nn.functional.cross_entropy(logits, layout.ids[1:], reduction="none")[layout.slots[1:] == 2]
    for density, examples, heldout in zip((2, 3), data.examples, data.heldout, strict=True):
        spans = [thought.chunks for episode in examples for thought in episode.of_type(Thought)]
        places = [(bool(index), offset) for span in spans for index, size in enumerate(span) for offset in range(size)]
        hard = [value for value, (later, offset) in zip(surprisals, places, strict=True) if later and not offset]
        easy = [value for value, (_, offset) in zip(surprisals, places, strict=True) if offset]
        assert min(hard) > max(easy) - 1e-5 and sum(examples.latent_steps) == 72 // density
        assert examples.lengths == [episode.length for episode in examples] == heldout.lengths
    again = by_surprisal(prepare(config), None, config, tmp_path, stop).for_stage("self_conditioned")
    assert again.examples[1].lengths == data.examples[1].lengths


@pytest.mark.slow
def test_two_ranks_measure_the_surprisal_of_one_and_train_with_every_option(trained, eight, tmp_path):
    stages = {"format_activation": {"epochs": 0}, "self_conditioned": {"rounds": 2, "self_distillation": 1}}
    changes = {"chunking": "surprisal", "densities": [2, 3], "tokens_per_thought": 3, "stages": stages}
    config = settings(trained, eight, tmp_path / "one", **changes)
    train(config)
    flags = [f"--{key}={json.dumps(value)}" for key, value in changes.items() if key != "chunking"]
    flags += ["--chunking=surprisal", "--system-prompt=Be brief.", "--batch-size=4", "--output", tmp_path / "two"]
    hybridlink("sft", "--model", trained, "--data", eight, "--nproc", 2, *flags)
    one, two = (load_file(tmp_path / name / "stages/surprisal.safetensors")["0"] for name in ("one", "two"))
    np.testing.assert_allclose(one, two, atol=1e-4)
    one, two = ([row["loss"] for row in read_lines(tmp_path / name / "metrics.jsonl")] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-3)


@pytest.mark.parametrize(
    "chunks",
    [
        "1,3,+,4,=|1|7,;|1,7,-,3,=|1|4",
        "9,*,4,.,0,=|3|6,;|2,+,2,=|4",
        "1,0,0,+|2,0,0,=|3|0|0",
        "3, /, 2, =| 1,.|5, cups,.| Add, 1,2,.",
        "So, x, =, -|1|2",
        "No, sums,.| Only, 1,2, words",
    ],
)
def test_an_equation_takes_a_step_for_its_left_side_and_one_for_each_digit_of_its_result(chunks):
    expected = [chunk.split(",") for chunk in chunks.split("|")]
    starts = starts_by_equation([piece for chunk in expected for piece in chunk], 6)
    assert np.diff(np.flatnonzero(starts), append=len(starts)).tolist() == [*map(len, expected)]


@given(st.lists(st.sampled_from([*"12=+;.", "", " ", " 3", " so"])), st.integers(1, 6))
def test_equations_only_add_cuts_to_those_of_the_clauses(pieces, limit):
    starts, clauses = starts_by_equation(pieces, limit), np.cumsum([0, *chunk_sizes(pieces, limit)])[:-1]
    assert len(starts) == len(pieces) and starts[clauses].all()
    assert all(pieces[at].strip().isdigit() and "=" in pieces[:at] for at in {*np.flatnonzero(starts)} - {*clauses})


@pytest.mark.parametrize(
    ("chunking", "expected"),
    [
        ("digit", ["(|1|3+|4)|*|2=|3|4", "(|1|3+|4)*|2=|3|4"]),
        ("equation", ["(1|3+|4)|*|2=|3|4", "(13|+|4)*|2=|3|4"]),
    ],
)
def test_a_run_trains_on_the_chunks_of_its_rule(base, model, tmp_path, chunking, expected):
    row = {"question": "Q", "rounds": [{"assistant": "<think><latent>(13+4)*2=34</latent></think>34"}]}
    rows = str(write_rows(tmp_path / "rows.jsonl", [NO_SPAN, row]))
    changes = {"chunking": chunking, "tokens_per_thought": 3, "densities": [2, 3]}
    config = settings(base, rows, tmp_path / "run", validation={"data": rows, "generate": False}, **changes)
    data = by_rule(prepare(config), model.renderer, config).for_stage("self_conditioned")
    for parts in (data.examples, data.heldout):
        chunks = [[*map(model.renderer.decode, model.lay_out([part[1]]).chunks)] for part in parts]
        assert [*map("|".join, chunks)] == expected
        assert [part.latent_steps for part in parts] == [[0, one.count("|") + 1] for one in expected]
    train(config)
    train(config.model_copy(update={"chunking": "clause", "output": tmp_path / "clause"}))
    own, clause = (
        {row["stage"]: row.get("eval_loss") for row in seeded_metrics(tmp_path / name)} for name in ("run", "clause")
    )
    assert [own[stage] == clause[stage] for stage in STAGES] == [True, False, False]
