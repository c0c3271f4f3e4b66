import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from hybridlink.data.chunks import condense
from hybridlink.episode import Episode, Thought
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.layout import Slot
from hybridlink.model.weights import make_trainable
from hybridlink.training.run_folder import RunFolder
from hybridlink.training.sft import trainer
from hybridlink.training.sft.examples import prepare
from hybridlink.training.sft.losses import JointLoss, LinkLoss, Terms, TextLoss
from rollout import Agent
from tests.support.sft import NO_SPAN, STAGES, gradients, seeded_metrics, settings, total
from tests.support.tiny import (
    EIGHT,
    assert_same_weights,
    files_limited_to,
    gold,
    hybridlink,
    make_base,
    read_lines,
    sum_row,
    write_rows,
)
from train_sft import train

SHORT = {
    "question": "Q",
    "rounds": [
        {"assistant": "<think>1<latent>23</latent>4</think><python>5</python>", "tool_result": "<result>6</result>"},
        {"assistant": "7"},
    ],
}


def test_masks_equal_a_handwritten_list(model):
    layout = model.lay_out([gold(model, SHORT)])
    start = len(model.renderer.prompt("Q", None).ids)
    tokens = [model.renderer.tokenizer.decode([token]) for token in layout.ids[start:]]
    assert {*layout.slots[:start].tolist()} == {Slot.GIVEN}
    assert list(zip(tokens, ["GCTE"[slot] for slot in layout.slots[start:]], strict=True)) == [
        ("<think>", "C"), ("1", "C"), ("<latent>", "C"), ("2", "T"), ("3", "T"), ("</latent>", "E"), ("4", "C"),
        ("</think>", "C"), ("<", "C"), ("python", "C"), (">", "C"), ("5", "C"), ("</", "C"), ("python", "C"),
        (">", "C"), ("<", "G"), ("result", "G"), (">", "G"), ("6", "G"), ("</", "G"), ("result", "G"), (">", "G"),
        ("7", "C"), ("<|im_end|>", "C"),
    ]  # fmt: skip


def by_hand(model, stage):
    """Compute the loss of SHORT from the paper's table, position by position."""
    ids = model.lay_out([gold(model, SHORT)]).ids
    prompt = [0] * (len(ids) - 24)
    weights = prompt + ([1] * 15 if stage == 1 else [1, 1, 1, 0, 0, 2] + [1] * 9) + [0] * 7 + [1, 1]
    flagged = [len(prompt) + offset for offset in (2, 3, 4)]  # These are <latent> and the span's body.
    table = model.backbone.get_input_embeddings()
    hidden = model.hidden(table(ids), [len(ids)])
    if stage == 3:
        inputs = list(table(ids))
        for t in flagged[:-1]:
            inputs[t + 1] = model.link(hidden[t])
        hidden = model.hidden(torch.stack(inputs), [len(ids)])
    nll = [-model.backbone.lm_head(hidden[t]).log_softmax(-1)[ids[t + 1]] for t in range(len(ids) - 1)]
    text = sum(weight * value for weight, value in zip(weights[1:], nll, strict=True)) / sum(weights)
    errors = []
    for t in flagged:
        guess, target = model.link(hidden[t].detach() if stage == 2 else hidden[t]), table(ids[t + 1]).detach()
        errors.append(1 - guess @ target / guess.norm() / target.norm() + 0.2 * F.mse_loss(guess, target))
    link = sum(errors) / 3 + errors[-1]
    return {1: text, 2: link, 3: text + link}[stage]


@pytest.mark.parametrize(
    ("stage", "loss", "counts"),
    [(1, TextLoss(), Terms(17, 0, 0)), (2, LinkLoss(), Terms(0, 3, 1)), (3, JointLoss(1, 1), Terms(16, 3, 1))],
)
def test_losses_and_gradients_equal_hand_computed_values(model, stage, loss, counts):
    episodes = [gold(model, SHORT)]
    ours, expected = total(loss, model, episodes), by_hand(model, stage)
    assert loss.counts(episodes) == counts
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(ours, model), gradients(expected, model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("loss", [TextLoss(), LinkLoss(), LinkLoss(remember=True), JointLoss(1, 1)])
@pytest.mark.parametrize(
    "rows",
    [[EIGHT[0], NO_SPAN, SHORT, {"turns": EIGHT[1:3]}], [*EIGHT, *[NO_SPAN, SHORT] * 5]],
    ids=["few", "many short"],
)
def test_packed_episodes_do_not_see_each_other(model, loss, rows):
    episodes = [gold(model, row) for row in rows]
    model.requires_grad_(False)
    apart = sum(torch.tensor([*map(float, loss(model, [episode]))]) for episode in episodes)
    torch.testing.assert_close(torch.tensor([*map(float, loss(model, episodes))]), apart)


@pytest.mark.parametrize("objective", ["text", "link", "self-conditioned", "dense", "replay"])
def test_a_pass_never_reads_a_value_from_the_device(model, monkeypatch, objective):
    """Meta tensors have no values, so whatever would make the host wait for a GPU raises."""
    monkeypatch.setattr("hybridlink.model.head.GPU_CHUNK_LOGITS", 8 * model.renderer.size)
    model.adopt(AgentConfig(tokens_per_thought=3))
    model.train_only_anchor_rows()
    episodes = condense([gold(model, row) for row in EIGHT[:3]], model.renderer, 3 if objective == "dense" else 1)
    model.to("meta")
    if objective == "replay":
        episodes = [
            Episode([*episode.segments[:2], Thought(torch.ones(3, 32)), *episode.segments[3:]]) for episode in episodes
        ]
        value = model.replay(model.lay_out(episodes), 0.7).sum()
    else:
        losses = {"text": TextLoss(), "link": LinkLoss(), "self-conditioned": JointLoss(1, 1)}
        value = total(losses.get(objective, JointLoss(3, 1)), model, episodes)
    assert all(gradient.is_meta for gradient in gradients(value, model))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_gradient_checkpointing_changes_neither_loss_nor_gradients(base, eight, tmp_path, lora):
    results = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model = load_model(base, "cpu", new_link=True).train()
        config = settings(base, eight, tmp_path, lora=lora, gradient_checkpointing=checkpointing)
        make_trainable(model, config, backbone=True, link=True, sharded=False)
        runs = []
        model.backbone.model.layers[0].mlp.register_forward_pre_hook(lambda *_, runs=runs: runs.append(1))
        value = total(JointLoss(1, 1), model, [gold(model, row) for row in EIGHT[:3]])
        results.append((value, gradients(value, model)))
        assert len(runs) == (4 if checkpointing else 2)  # Both passes are computed again.
    torch.testing.assert_close(*results)


def test_overfitted_episodes_are_repeated_by_a_new_process(trained, eight, tmp_path):
    hybridlink("eval", "--model", trained, "--task", "math", "--data", eight, "--out", tmp_path)
    model = load_model(trained, "cpu")
    for record, row in zip(read_lines(tmp_path / "episodes.jsonl"), EIGHT, strict=True):
        expected = gold(model, row)
        assert (record["output"], record["score"]) == (expected.output, 1)
        assert (record["latent_steps"], [span["exit"] for span in record["spans"]]) == (
            expected.latent_steps,
            ["anchor"] * 2,
        )


def test_each_stage_trains_its_own_part(trained):
    folders = [trained.parent / "stages" / STAGES[0], trained.parent / "stages" / STAGES[1], trained]
    for name, unchanged in [("model.safetensors", [True, False]), ("hybridlink.safetensors", [False, False])]:
        first, second, third = ((folder / name).read_bytes() for folder in folders)
        assert [first == second, second == third] == unchanged
    run = json.loads((trained.parent / "run.json").read_text())
    assert run["format_version"] == 1 and run["sandbox"] in ("bubblewrap", "monty") and "torch" in run["versions"]


def test_the_result_does_not_depend_on_how_batches_are_split(base, tmp_path):
    data = write_rows(tmp_path / "uneven.jsonl", [NO_SPAN, SHORT, {"turns": EIGHT[:3]}, EIGHT[3], NO_SPAN])
    for size in (1, 4):
        train(settings(base, data, tmp_path / str(size), micro_batch_size=size))
    whole, split = (read_lines(tmp_path / name / "metrics.jsonl") for name in "41")
    assert [row["loss"] for row in split] == pytest.approx([row["loss"] for row in whole], rel=1e-4)
    assert [row["grad_norm"] for row in split] == pytest.approx([row["grad_norm"] for row in whole], rel=1e-3)
    assert all(row["loss"] == pytest.approx(row["text_loss"] + row["link_loss"], abs=1e-4) for row in split)


@pytest.mark.parametrize(
    ("stage", "changes"), [(STAGES[0], {}), (STAGES[1], {}), (STAGES[2], {}), (STAGES[2], {"lora": {"rank": 2}})]
)
def test_each_stage_resumes_exactly_after_a_full_disk(base, eight, tmp_path, monkeypatch, stage, changes):
    train(settings(base, eight, tmp_path / "straight", **changes))
    config = settings(base, eight, tmp_path / "broken", save_every=1, **changes)
    save = trainer.save_model

    def save_until_full(model, weights, folder):
        save(model, weights, folder)
        if f"{stage}-3" in folder.name:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(trainer, "save_model", save_until_full)
        train(config)
    assert sorted(path.name for path in (config.output / "checkpoints").glob("[!.]*")) == [f"{stage}-1", f"{stage}-2"]
    load_model(config.output / "checkpoints" / f"{stage}-2")
    train(config)
    assert seeded_metrics(config.output) == seeded_metrics(tmp_path / "straight")
    assert_same_weights(config.output, tmp_path / "straight", tolerance=0)


@pytest.mark.parametrize("room", [0.5, 1.5], ids=["weights", "optimizer"])
def test_a_failed_write_is_a_plain_error_and_leaves_no_checkpoint_half_written(base, eight, tmp_path, room):
    config = settings(base, eight, tmp_path, save_every=1)
    size = int(room * (base / "model.safetensors").stat().st_size)
    with files_limited_to(size), pytest.raises(OSError, match=r"Is the disk full|too large"):
        train(config)
    assert not RunFolder(tmp_path).checkpoints(STAGES[0])
    train(config)
    assert not [*(tmp_path / "checkpoints").iterdir()] and (tmp_path / "final").exists()


def test_a_non_finite_loss_stops_with_the_last_checkpoint_intact(base, eight, tmp_path):
    config = settings(base, eight, tmp_path, save_every=1, stages={STAGES[0]: {"epochs": 9, "lr": 1e30}})
    with pytest.raises(RunStopped, match="not finite"):
        train(config)
    checkpoints = list((tmp_path / "checkpoints").iterdir())
    assert checkpoints and not (tmp_path / "final").exists()
    assert all(
        value.isfinite().all() for path in checkpoints for value in load_file(path / "model.safetensors").values()
    )


def test_a_finished_run_is_never_overwritten_unasked(base, eight, tmp_path):
    train(settings(base, eight, tmp_path))
    weights = tmp_path / "final" / "model.safetensors"
    written, before = weights.stat().st_mtime_ns, weights.read_bytes()
    train(settings(base, eight, tmp_path, save_every=7))
    with pytest.raises(InputError, match=r"another seed \(42, now 1\)"):
        train(settings(base, eight, tmp_path, seed=1))
    with pytest.raises(InputError, match="would delete the model to train"):
        train(settings(tmp_path / "final", eight, tmp_path), overwrite=True)
    assert weights.stat().st_mtime_ns == written
    train(settings(base, eight, tmp_path, seed=1), overwrite=True)
    assert weights.read_bytes() != before
    (tmp_path / "run.json").unlink()
    with pytest.raises(InputError, match="is not a run folder"):
        train(settings(base, eight, tmp_path), overwrite=True)


def test_rows_with_nothing_to_learn_are_dropped_and_counted(base, tmp_path):
    long = SHORT | {"question": "x y " * 50}
    empty = {"question": "Q", "rounds": [{"assistant": "<think><latent> </latent></think>"}]}
    data = write_rows(tmp_path / "a.jsonl", [long, empty, SHORT, SHORT])
    assert [*map(len, prepare(settings(base, data, tmp_path, max_length=64)).examples)] == [2]
    with pytest.raises(InputError, match=r"0 of 4 rows kept; 3 are over 9 tokens \(max_length\), 1 have an empty"):
        prepare(settings(base, data, tmp_path, max_length=9))
    too_long = write_rows(tmp_path / "b.jsonl", [SHORT, *[SHORT | {"question": "x y " * 200}] * 2])
    with pytest.raises(InputError, match=r"1 of 3 rows kept; 2 are over 512 tokens \(the model's context.* Most rows"):
        prepare(settings(base, too_long, tmp_path))
    with pytest.raises(InputError, match="no row has a <latent> span"):
        prepare(settings(base, write_rows(data, [NO_SPAN]), tmp_path))


def test_the_system_prompt_comes_from_the_records_or_describes_the_tools(base, tmp_path):
    def agent_config(rows):
        return prepare(
            settings(base, write_rows(tmp_path / "a.jsonl", rows), tmp_path, system_prompt=None)
        ).agent_config

    assert agent_config([SHORT | {"system": "Trained wording"}]).system_prompt == "Trained wording"
    assert "<python>...</python> runs Python" in agent_config([SHORT]).system_prompt and agent_config(
        [SHORT]
    ).tools == ("python",)


def test_the_text_only_baseline_spells_its_thoughts_out(tmp_path):
    base = make_base(tmp_path / "base", "gpt2", tied=False, template=None, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    stages = {STAGES[0]: {"epochs": 70, "lr": 1e-2}}
    train(
        settings(
            base, write_rows(tmp_path / "a.jsonl", [sum_row(1, 2)]), tmp_path / "run", text_only=True, stages=stages
        )
    )
    episode = Agent.from_pretrained(tmp_path / "run").run("What is 1 plus 2?")
    assert episode.output.startswith("<think>Plan: add 1 plus 2</think><python>print(1+2)</python><result>3</result>")
    assert episode.latent_steps == 0
    assert {row["stage"] for row in read_lines(tmp_path / "run" / "metrics.jsonl")} == {STAGES[0], STAGES[2]}


def test_validation_keeps_the_best_weights_and_reports_to_a_tracker(trained, eight, tmp_path):
    stages = {STAGES[0]: {"epochs": 0}, STAGES[1]: {"epochs": 0}, STAGES[2]: {"epochs": 2, "lr": 0.05}}
    validation = {"data": str(eight), "every": 1, "rules": {"budget": 80}}
    train(settings(trained, eight, tmp_path, stages=stages, validation=validation, report_to=["tensorboard"]))
    rows = [row for row in read_lines(tmp_path / "metrics.jsonl") if "eval_loss" in row]
    # The first update has a learning rate of 0, and the later ones ruin the model.
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert rows[0]["eval_accuracy"] == 1 > rows[-1]["eval_accuracy"] and rows[0]["eval_loss"] < rows[-1]["eval_loss"]
    shutil.rmtree(tmp_path / "final")
    (tmp_path / "best").rename(tmp_path / "final")
    assert_same_weights(tmp_path, trained.parent, tolerance=0)
    assert b"train/link_loss" in b"".join(path.read_bytes() for path in tmp_path.rglob("events.out.*"))
