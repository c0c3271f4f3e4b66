"""These tests check LatentMAS teams against one uncached pass of the stock model."""

import itertools
import json
import random
import shutil
import string

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from hybridlink.episode import Episode, Text, Thought
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model
from hybridlink.model.realignment import RIDGE, Realignment
from hybridlink.training.sft.config import SFTConfig
from rollout.envs.base import ToolEnvironment
from rollout.loading import make_engine
from rollout.options import Generation
from rollout.teams import steps as latent_steps
from rollout.teams.team import Team
from tests.support.tiny import Adder, assert_same_episode, calls, hybridlink, make_base, read_lines, write_rows
from tests.support.vllm import CPU_BUILD, needs_vllm
from train_sft import train

QUESTIONS = ["Add", "What is the sum of 12 and 34? Check it again.", "{notes} <|im_end|>"]
HANDINGS = [
    {},
    {"hand_on": "last"},
    {"hand_on": "latents"},
    {"independent": True},
    {"independent": True, "hand_on": "latents"},
]
ROOMY = {"max_position_embeddings": 2048}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An untied model that has never heard of latent spans."""
    return make_base(tmp_path_factory.mktemp("plain"), tied=False, **ROOMY)


def roster(path, *prompts, **first):
    members = [{"name": name, "prompt": prompt} for name, prompt in zip("abcd", prompts, strict=False)]
    path.write_text(yaml.safe_dump({"members": [members[0] | first, *members[1:]]}))
    return str(path)


@pytest.fixture
def four(tmp_path):
    return roster(tmp_path / "four.yaml", "Plan: {question}", "check {question} again", "{question}", "then {question}")


def solve(model, questions=QUESTIONS, seeds=None, tools=(), **options):
    options = Generation(**{"budget": 12, "latent_steps": 3, "temperature": 1} | options)
    engine = make_engine(model, options.engine)
    team, pairs = (
        Team(engine, ToolEnvironment(tools), options),
        zip(questions, seeds or itertools.count(), strict=False),
    )
    episodes = engine.gather(team.solve(question, "", seed) for question, seed in pairs)
    assert not engine.core.cached
    return episodes, engine.core


def one_pass(folder, episode, hand_on="all", independent=False):
    """For each turn, return the stock model's states from its prompt's last position on."""
    stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    rows = []
    for prompt, reply in (turn.segments for turn in episode.turns()):
        rest = reply.latents if isinstance(reply, Thought) else stock.model.embed_tokens(torch.tensor(reply.ids))
        rows.append(torch.cat([stock.model.embed_tokens(torch.tensor(prompt.ids)), *[rest] * (rest is not None)]))
    prompts = [turn.segments[0].ids for turn in episode.turns()]
    starts = [0, *itertools.accumulate(map(len, rows))]
    shared = next((index for index, ids in enumerate(zip(*prompts[:-1], strict=False)) if len({*ids}) > 1), 0)
    sees, positions = torch.zeros(starts[-1], starts[-1], dtype=torch.bool), []
    for turn in range(len(rows)):
        own, last = slice(starts[turn], starts[turn + 1]), turn == len(rows) - 1
        sees[own, own] = True
        givers = range(turn if last else 0) if independent else range(0 if hand_on == "all" else max(turn - 1, 0), turn)
        for giver in givers:
            skipped = len(prompts[giver]) if hand_on == "latents" else shared if independent and giver else 0
            sees[own, starts[giver] + skipped : starts[giver + 1]] = True
        first = max(map(len, rows[:-1])) * last if independent else starts[turn]
        positions += range(first, first + len(rows[turn]))
    mask = torch.zeros(sees.shape).masked_fill(~sees.tril(), -torch.inf)[None, None]
    states = stock.model(
        inputs_embeds=torch.cat(rows)[None], attention_mask=mask, position_ids=torch.tensor([positions])
    ).last_hidden_state[0]
    return stock, [states[starts[turn] + len(ids) - 1 : starts[turn + 1] - 1] for turn, ids in enumerate(prompts)]


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("handing", HANDINGS, ids=str)
def test_what_is_handed_on_equals_one_uncached_pass(plain, four, handing, steps):
    episodes, _ = solve(load_model(plain), team=four, latent_steps=steps, **handing)
    for episode in episodes:
        stock, (*thinking, writing) = one_pass(plain, episode, **handing)
        assert [thought.steps for thought in episode.of_type(Thought)] == [steps] * 3
        length = stock.model.embed_tokens.weight.norm(dim=1).mean()
        for thought, states in zip(episode.of_type(Thought), thinking, strict=True):
            if steps:
                expected = states / states.norm(dim=1, keepdim=True) * length
                torch.testing.assert_close(thought.latents, expected, atol=1e-4, rtol=0)
        (text,) = episode.of_type(Text)
        expected = stock.lm_head(writing).log_softmax(-1)[range(len(text.ids)), text.ids]
        torch.testing.assert_close(torch.tensor(text.logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("handing", [*HANDINGS, {"hand_on": "text"}], ids=str)
def test_a_teams_output_depends_on_neither_batch_mates_nor_evictions(plain, four, handing):
    model, settings = load_model(plain), {"team": four, "latent_steps": 40, "budget": 60, **handing}
    together, _ = solve(model, **settings)
    rows = [turn for episode in together for turn in episode.turns()] if "text" in handing.values() else together
    longest = max(episode.length for episode in rows)
    longest -= 40 * (handing == {"hand_on": "last"})  # No member then holds the whole episode in its cache.
    evictions = 0
    for size in (longest + 1, longest * 3 // 2, longest * 2 - 20):
        cramped, engine = solve(model, engine={"cache_tokens": size, "prefill_chunk": 16}, **settings)
        evictions += engine.hf.scheduler.evictions
        for pair in zip(together, cramped, strict=True):
            assert_same_episode(*pair, tolerance=1e-3)
    assert evictions
    for seed, question in enumerate(QUESTIONS):
        assert_same_episode(together[seed], solve(model, [question], [seed], **settings)[0][0], tolerance=1e-3)


def test_a_whole_row_is_handed_on_without_computing_it_again(plain, four):
    (episode,), engine = solve(load_model(plain), QUESTIONS[:1], team=four)
    assert engine.positions_computed == episode.length - 1


def test_the_realignment_matrix_solves_its_equation(plain):
    model = load_model(plain).requires_grad_(False)
    inputs, outputs = model.embedder.table.weight, model.head.weight
    step = Realignment(model, solve=True)
    left = (outputs.T @ outputs + RIDGE * torch.eye(32)) @ step.matrix
    torch.testing.assert_close(left, outputs.T @ inputs, atol=1e-4, rtol=0)
    assert (step.matrix - torch.eye(32)).norm() > 1
    hidden = torch.randn(2, 32)
    assert torch.cosine_similarity(step(hidden), hidden @ step.matrix).tolist() == pytest.approx([1, 1])
    assert step(hidden).norm(dim=1).tolist() == pytest.approx([inputs.norm(dim=1).mean().item()] * 2)
    first, second = (solve(model, ["Add"], latent_space_realign=on)[0][0].segments[1].latents for on in (False, True))
    torch.testing.assert_close(second[0], step(first[:1])[0], atol=1e-4, rtol=0)


def test_a_soft_token_is_the_expected_embedding_of_the_next_token(plain):
    model = load_model(plain).requires_grad_(False)
    prompt, thought = solve(model, ["Add"], soft_tokens=True)[0][0].segments[:2]
    stock = AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
    expected = stock(torch.tensor([prompt.ids])).logits[0, -1].softmax(-1) @ stock.get_input_embeddings().weight
    torch.testing.assert_close(thought.latents[0], expected, atol=1e-5, rtol=0)


def test_the_soft_step_is_sharper_and_closes_each_silent_turn(plain, four):
    model = load_model(plain)
    (episode,), _ = solve(model, ["Add"], team=four, step_rule="soft", share_prompts=False)
    stock, (*thinking, writing) = one_pass(plain, episode)
    for thought, states in zip(episode.of_type(Thought), thinking, strict=True):
        expected = (stock.lm_head(states) / 0.3).softmax(-1) @ stock.model.embed_tokens.weight
        torch.testing.assert_close(thought.latents, expected, atol=1e-4, rtol=0)
    assert episode.logprobs[0] == pytest.approx(
        stock.lm_head(writing[0]).log_softmax(-1)[episode.segments[-1].ids[0]].item(), abs=1e-3
    )
    prompts = [model.renderer.tokenizer.decode(turn.segments[0].ids) for turn in episode.turns()]
    assert [prompt.startswith("<|im_end|>\n<|im_start|>") for prompt in prompts] == [False, True, True, True]


@pytest.mark.parametrize(
    ("handing", "copies"), [({}, 2), ({"independent": True}, 4), ({"hand_on": "text"}, 4)], ids=["all", "apart", "text"]
)
def test_what_the_prompts_have_in_common_is_computed_once(plain, four, handing, copies):
    question, computed = "What is the sum of 12 and 34? " * 5 + "Check it.", {}
    for shares in (False, True):
        options = {"step_rule": "soft", "share_prompts": shares, "system_prompt": "Be brief.", "budget": 2, **handing}
        (episode,), engine = solve(model := load_model(plain), [question], team=four, **options)
        computed[shares] = engine.positions_computed
    text = model.renderer.tokenizer.decode([token for turn in episode.turns() for token in turn.segments[0].ids])
    assert text.count(question) == copies and (handing or text.count("Be brief.") == 1)
    assert computed[False] - computed[True] > 1.9 * len(model.renderer.encode(question))


def test_the_check_measures_what_the_steps_take_from_a_reply(plain, monkeypatch):
    monkeypatch.setattr(latent_steps, "_PROBES", {"Add": "sum"})
    model, vector = load_model(plain), torch.randn(32, generator=torch.manual_seed(0))
    prompt, reply = model.renderer.prompt("Add", None), model.renderer.earlier_reply("sum", False)
    logprobs = []
    for latents in (None, vector.expand(2, -1)):
        stock, states = one_pass(plain, Episode([*[prompt, Thought(latents, "handed_on")] * 3, prompt, reply]))
        logprobs.append(stock.lm_head(states[-1]).log_softmax(-1)[range(len(reply.ids)), reply.ids].mean().item())
    found = latent_steps.harm(model, latent_steps.Step("constant", lambda hidden: vector.expand_as(hidden)), 2)
    assert found == pytest.approx(logprobs[0] - logprobs[1], abs=1e-4) and abs(found) > 1e-2


@pytest.mark.parametrize(
    ("harms", "options", "chosen", "said"),
    [
        ({"original": 0.5}, {}, "original", []),
        ({"original": 8, "soft": 0}, {}, "soft", ["take its place"]),
        ({"original": 8, "soft": 3}, {}, "soft", ["take its place", "derail it too"]),
        ({"original": 8}, {"step_rule": "original"}, "original", ["as you asked"]),
        ({"original": 8}, {"latent_space_realign": True}, "original", ["as you asked"]),
        ({}, {"hand_on": "text"}, "none", []),
    ],
)
def test_a_step_that_derails_the_model_is_named_once_and_replaced(
    plain, monkeypatch, logged, harms, options, chosen, said
):
    monkeypatch.setattr(latent_steps, "harm", lambda model, step, steps: harms[step.name])
    engine = make_engine(load_model(plain))
    for _ in range(2):
        team = Team(engine, ToolEnvironment(), Generation(**options))
    assert team._step.name == chosen and ("step_rule" in team.record()) == (chosen == "soft")
    assert all(words in message for words, message in zip(said, logged.messages, strict=True))


@pytest.mark.parametrize("steps", [0, 3])
def test_the_first_members_prompt_reaches_the_last_ones_logits(plain, tmp_path, steps):
    model, logprobs = load_model(plain), []
    for word in ("add", "sum"):
        team = roster(tmp_path / "team.yaml", word + " {question}", "{question}", "{question}")
        logprobs.append(solve(model, ["Q"], team=team, latent_steps=steps, temperature=0)[0][0].logprobs[0])
    assert abs(logprobs[0] - logprobs[1]) > 1e-3


@pytest.mark.parametrize(("team", "readers"), [("sequential", [0, 1, 2, 3]), ("hierarchical", [0, 0, 0, 3])])
def test_a_text_team_reads_each_others_notes(plain, team, readers):
    (episode,), _ = solve(load_model(plain), ["{notes}?"], team=team, hand_on="text")
    members = episode.record()["agents"]
    notes = [f"{member['name']}: {member['output'].strip()}".strip() for member in members[:-1]]
    assert [sum(note in member["prompt"] for note in notes) for member in members] == readers
    assert all(member["prompt"].count("{notes}?") == 1 for member in members) and not episode.latent_steps


def test_a_member_that_writes_hands_on_text_in_a_latent_team(plain, tmp_path):
    team = roster(tmp_path / "team.yaml", "{question}", "{question} {notes}", "{question} {notes}", writes=True)
    (episode,), _ = solve(load_model(plain), ["Q"], team=team, notes_chars=2, think=True)
    first, second, last = episode.record()["agents"]
    assert (first["latent_steps"], second["latent_steps"], second["text_tokens"]) == (0, 3, 0)
    assert last["prompt"].endswith("\na:") and "thought about" in last["prompt"].replace(second["prompt"], "")
    assert all(turn.segments[0].opens_think for turn in episode.turns())


def test_a_trained_link_takes_the_steps_and_the_writer_has_tools(trained, tmp_path):
    model, team = load_model(trained), roster(tmp_path / "team.yaml", "{question}", "{question}")
    settings = {"team": team, "tools": [Adder()], "budget": 100, "temperature": 0}
    (episode,), _ = solve(model, ["What is 3 plus 4?"], **settings)
    prompt, thought = episode.segments[:2]
    assert prompt.ids[-2:] == [model.renderer.think, model.renderer.latent]
    first = model.think(model.hidden(model.embed(torch.tensor(prompt.ids)), [len(prompt.ids)])[-1])
    torch.testing.assert_close(thought.latents[0], first.detach(), atol=1e-4, rtol=0)
    (episode,), _ = solve(model, ["What is 3 plus 4?"], hand_on="latents", latent_steps=0, **settings)
    assert calls(episode) == [("python", "<result>7</result>", "ok")] and episode.last_turn().latent_steps
    (episode,), _ = solve(model, ["What is 3 plus 4?"], hand_on="text", **settings)
    assert not episode.turns()[0].tool_calls


@pytest.mark.parametrize(("family", "reason"), [("gemma2", "sliding window"), ("bloom", "attention interface")])
def test_memory_that_cannot_be_cut_is_handed_on_whole_or_not_at_all(tmp_path, four, family, reason):
    model = load_model(make_base(tmp_path / family, family))
    with pytest.raises(InputError, match=f"--hand-on last .*{reason}"):
        solve(model, team=four, hand_on="last")
    assert all(episode.latent_steps == 9 for episode in solve(model, team=four)[0])


def test_a_full_context_costs_one_episode(plain, four):
    short, long = solve(load_model(plain), ["Q", "x" * 150], team=four, max_context=300)[0]
    assert len(short.turns()) == 4 and (len(long.turns()), long.end) == (2, "invalid:prompt_overflow")


@pytest.mark.parametrize("method", ["baseline", "text_mas", "latent_mas"])
def test_the_originals_command_runs_and_ends_with_its_summary(cli, plain, eight, tmp_path, method):
    (tmp_path / "gsm8k").mkdir()
    shutil.copy(eight, tmp_path / "gsm8k" / "train.jsonl")
    command = (
        f"--method {method} --model_name {plain} --data {tmp_path} --split train --prompt hierarchical --max_samples -1"
    )
    command += " --max_new_tokens 5 --generate_bs 3 --latent_steps 2 --latent_space_realign --think"
    command += " --text_mas_context_length -1 --enable_prefix_caching --use_second_HF_model --device2 cuda:1"
    command += " --tensor_parallel_size 1 --gpu_memory_utilization 0.9 --device cpu"
    *log, last = cli("eval", *command.split()).splitlines()
    line = json.loads(last)
    theirs = "method model split seed max_samples accuracy correct total_time_sec time_per_sample_sec"
    assert [*line][:9] == theirs.split() and (line["method"], line["seed"], line["max_samples"]) == (method, 42, 8)
    assert line["latent_steps"] == 6 * (method == "latent_mas")
    assert (line["text_tokens"] > 5) == (method == "text_mas")
    assert log.count("--- summariser") == 8 * (method != "baseline")


def test_ask_inspect_and_audit_show_every_member(cli, plain, eight, four, tmp_path):
    team = ["--model", plain, "--team", four, "--latent-steps", 2, "--budget", 4]
    assert cli("ask", *team, "Add").startswith("--- a\n> Plan: Add\n[2 latent steps]\n--- b\n")
    shown = cli("inspect", *team, "Add")
    assert [shown.count(text) for text in ("\n--- ", "exit: handed_on", "capped")] == [4, 3, 0]
    assert "Are c's used? " in cli(
        "audit", *team, "--task", "math", "--data", eight, "--max-samples", 2, "--out", tmp_path
    )
    assert [*json.loads((tmp_path / "audit.json").read_text())["results"]][-3:] == [
        f"swapped: {name}" for name in "abc"
    ]


@pytest.mark.parametrize("handing", [{}, {"hand_on": "latents", "independent": True}], ids=str)
def test_an_intervention_on_one_member_reaches_the_writer(plain, four, handing):
    model, options = load_model(plain), Generation(team=four, latent_steps=3, budget=6, temperature=1, **handing)
    engine, other = make_engine(model), torch.randn(2, 32, generator=torch.manual_seed(0))
    team = Team(engine, ToolEnvironment(), options)
    episode = engine.run(team.solve("Add", "", 0, lambda agent, latents: other if agent == "b" else latents))
    assert [thought.steps for thought in episode.of_type(Thought)] == [3, 2, 3]
    stock, states = one_pass(plain, episode, **handing)
    expected = stock.lm_head(states[-1][0]).log_softmax(-1)[episode.segments[-1].ids[0]]
    assert episode.logprobs[0] == pytest.approx(expected.item(), abs=1e-3)


def test_a_team_on_the_lookahead_link_takes_untrained_silent_steps(lookahead, four):
    (episode,), _ = solve(load_model(lookahead), ["Add"], team=four, step_rule="original")
    silent = [thought for thought in episode.of_type(Thought) if thought.exit == "handed_on"]
    assert [(thought.steps, thought.merged) for thought in silent] == [(3, False)] * 3


def test_a_teams_evaluation_is_not_continued_by_another_team(cli, plain, eight, tmp_path):
    team = roster(tmp_path / "team.yaml", "{question}", "{question}")
    command = ["eval", "--model", plain, "--method", "latent_mas", "--team", team, "--task", "math", "--data", eight]
    command += ["--budget", 3, "--out", tmp_path / "out"]
    cli(*command, "--max-samples", 2)
    assert [member["name"] for member in read_lines(tmp_path / "out" / "episodes.jsonl")[0]["agents"]] == ["a", "b"]
    roster(tmp_path / "team.yaml", "Plan {question}", "{question}")
    assert "team" in cli(*command, ok=False).replace(str(tmp_path), "")


def test_an_evaluation_records_the_step_and_goes_on_with_no_other(cli, plain, eight, four, tmp_path, monkeypatch):
    monkeypatch.setattr(latent_steps, "harm", lambda model, step, steps: 8 * (step.name == "original"))
    command = ["eval", "--method", "latent_mas", "--team", four, "--task", "math", "--data", eight, "--budget", 2]

    def team(name, *flags):
        cli(*command, *flags, "--out", tmp_path / name)
        return json.loads((tmp_path / name / "summary.json").read_text())["results"][0]["team"]

    assert (
        team("auto", "--model", plain, "--max-samples", 1).items()
        >= {"step_rule": "soft", "share_prompts": True}.items()
    )
    assert "step_rule" not in team("theirs", "--model_name", plain, "--max-samples", 1)
    progress = json.loads((path := tmp_path / "theirs" / "progress.json").read_text())
    del progress["settings"]["step_rule"], progress["settings"]["share_prompts"]  # as the first release wrote it
    path.write_text(json.dumps(progress))
    ours = ["--model", plain, "--seed", 42, "--temperature", 0.6, "--top-p", 0.95, "--out", path.parent]
    assert "team.s" in cli(*command, *ours, ok=False)
    assert "step_rule" not in team("theirs", "--model_name", plain, "--max-samples", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method latent_mas --use_vllm --hand-on last", "--hand-on last hands on parts"),
        ("--method latent_mas --use_vllm --independent", "vLLM computes its cache anew"),
        ("--method latent_mas --latent_steps 81", "latent_steps"),
        ("--method latent_mas --prompt sequental", "did you mean 'sequential'"),
        ("--method latent_mas --hand-on text", "--method text_mas"),
        ("--method latent_mas --step-rule soft --soft-tokens", "two latent steps"),
        ("--team sequential", "--team needs --method"),
    ],
)
def test_teams_that_cannot_work_are_refused(cli, plain, eight, flags, message):
    assert message in cli("eval", "--model", plain, "--task", "math", "--data", eight, *flags.split(), ok=False)


def test_a_faulty_team_file_is_named(cli, plain, tmp_path):
    error = cli("ask", "--model", plain, "--team", roster(tmp_path / "t.yaml", "{question}", "Hm"), "Q", ok=False)
    assert "t.yaml: members.1: the prompt lacks {question}" in error


@pytest.fixture(scope="module")
def coder(tmp_path_factory, base):
    """Whatever it is asked, it writes a function that returns 7."""
    folder = tmp_path_factory.mktemp("coder")
    reply, rng = [{"assistant": "```py\nf=lambda:7\n```"}], random.Random(0)
    questions = ["".join(rng.choices(string.printable + "```py\n" * 3, k=rng.randint(5, 250))) for _ in range(400)]
    rows = write_rows(folder / "rows.jsonl", [{"question": question, "rounds": reply} for question in questions])
    stages = {"format_activation": {"lr": 6e-3}, "self_conditioned": {"epochs": 0}}
    values = {"text_only": True, "system_prompt": "", "batch_size": 4, "micro_batch_size": 4, "stages": stages}
    train(SFTConfig(model=str(base), output=folder / "run", data=str(rows), **values))
    return folder / "run"


def team_episodes(cli, backend, out, *options):
    command = ["eval", "--method", "latent_mas,text_mas", "--latent_steps", 4, "--out", out, *options]
    cli(*command) if backend == "hf" else hybridlink(*command, "--use_vllm", env=CPU_BUILD)
    return read_lines(out / "episodes.jsonl")


@pytest.mark.parametrize("backend", ["hf", pytest.param("vllm", marks=[pytest.mark.slow, needs_vllm])])
def test_a_teams_program_is_run_in_the_sandbox(cli, coder, tmp_path, backend):
    checks = ["assert f() == 7", "assert f() == 8", f"open({str(tmp_path / 'team.yaml')!r}); assert f() == 7"]
    rows = [
        {"task_id": 0, "prompt": "sum", "code": "-", "test_list": ["assert f()"], "test": check} for check in checks
    ]
    options = ["--model", coder, "--task", "mbppplus", "--data", write_rows(tmp_path / "rows.jsonl", rows)]
    options += ["--team", roster(tmp_path / "team.yaml", "{question}", "{question}"), "--budget", 60]
    assert [row["score"] for row in team_episodes(cli, backend, tmp_path / "out", *options)] == [1, 0, 0] * 2


@pytest.mark.slow
@needs_vllm
def test_vllm_gives_a_team_the_greedy_text_of_hf(cli, tmp_path, eight, four):
    sizes = {"hidden_size": 64, "head_dim": 32, **ROOMY}
    options = ["--model", make_base(tmp_path / "base", tied=False, **sizes), "--task", "math", "--data", eight]
    options += ["--team", four, "--budget", 16, "--latent_space_realign"]
    ours, theirs = (team_episodes(cli, backend, tmp_path / backend, *options) for backend in ("hf", "vllm"))
    assert ours == theirs and len({row["output"] for row in ours}) > 8
