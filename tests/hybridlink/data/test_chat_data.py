"""Trajectories in the chat format are converted, validated and trained on."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from hybridlink.config.generation import Rules, Span
from hybridlink.data.io.rows import make_row
from hybridlink.data.sources import Source
from hybridlink.data.trajectories import gold_episode, parse_trajectory
from hybridlink.episode import Prompt, Text, Thought
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import read_agent_config
from hybridlink.model.layout import Slot, lay_out
from hybridlink.model.schemas import tool_schemas
from hybridlink.training.sft.examples import prepare
from rollout.engine.sequence import Request, Sequence
from tests.support import chat
from tests.support.chat import SAMPLE, TOOLS, call, log
from tests.support.sft import STAGES, settings
from tests.support.tiny import EIGHT, SHARED, make_base, read_lines, write_rows
from tools.base import ToolResult
from tools.settings import PythonSettings
from train_sft import train

LOGS = SHARED.parent / "cases" / "support-logs.jsonl"
STORED = read_lines(SAMPLE / "trajectories.jsonl")
LOOK = {"name": "look", "arguments": {"order": "1"}, "result": "sent"}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parsed(record):
    return parse_trajectory(make_row(record, "here"))


def test_a_support_log_keeps_its_greeting_its_words_and_its_parallel_calls(convert, logged):
    records = convert([log(1), log(5)], form=None)
    assert records == STORED and "Writing the chat format" in logged.text and "4 spans, 4 calls" in logged.text
    assert records[0] | {"id": None} == {
        "id": None,
        "format_version": 2,
        "format": "chat",
        "system": "Be brief.",
        "tools": TOOLS[:1],
        "turns": [
            {"question": "", "rounds": [{"assistant": "Hi."}]},
            {
                "question": "1 and 2?",
                "rounds": [
                    {
                        "assistant": "<think>\n<latent>check it again</latent>\n</think>\n\nWait.",
                        "tool_calls": [LOOK, {"name": "look", "arguments": {"order": "2"}, "result": "lost"}],
                    },
                    {"assistant": "<think>\n<latent>then done</latent>\n</think>\n\n1 is sent."},
                ],
            },
        ],
    }


def test_the_papers_format_is_the_default_only_where_the_answers_are_boxed(convert):
    row = log(1) | {"messages": log(1)["messages"][2:-1]}
    (record,) = convert([row], form=None)
    assert (record["format"], record["question"]) == ("chat", "1 and 2?") and "boxed" not in json.dumps(record)
    row["messages"][-1] = said("assistant", "\\boxed{1}")
    assert convert([row], form=None)[0]["format_version"] == 1
    told = {"instruction": "Greet.", "output": "Hello."}
    assert convert([told], form=None)[0]["rounds"] == [{"assistant": "Hello."}]
    assert convert([told | {"output": "\\boxed{1}"}], form=None)[0]["format_version"] == 1
    assert "--format chat allows that" in convert([log(1)], "--format", "paper", ok=False)
    assert "is written from messages" in convert([{"question": "Q", "solution": "S"}], "--format", "chat", ok=False)


def test_a_chat_may_end_with_calls_or_go_on_without_a_reply_to_them(convert):
    asking = [said("user", "Q"), said("assistant", None, tool_calls=[call("a", "look", order="1")])]
    rows = [asking, [*asking, said("tool", "sent")], [*asking, said("tool", "sent"), said("user", "So?"), asking[1]]]
    open_call, answered, interrupted = convert([{"messages": row} for row in rows], "--format", "chat")
    assert open_call["rounds"][0]["tool_calls"] == [{"name": "look", "arguments": {"order": "1"}}]
    assert answered["rounds"] == [{"assistant": "", "tool_calls": [LOOK]}]
    assert interrupted["turns"][0]["rounds"] == [*answered["rounds"], {"assistant": ""}]
    renderer = chat.renderer_with("qwen3")
    last = gold_episode(parsed(open_call), renderer, None, False).segments[-1]
    assert renderer.tokenizer.decode(last.ids).endswith("</tool_call><|im_end|>")


@pytest.mark.parametrize("form", ["paper", "chat"])
def test_a_reply_of_weight_0_is_context_and_no_target(convert, form):
    asking = said("assistant", "<think>guess</think>", tool_calls=[call("a", "look", order="1")], weight=0)
    poor = [said("user", "Q"), asking, said("tool", "sent"), said("assistant", "Rude.", weight=0)]
    (record,) = convert([{"messages": [*poor, said("user", "Again"), said("assistant", "Kind.", weight=1)]}], form=form)
    renderer = chat.renderer_with("qwen3")
    layout = lay_out([gold_episode(parsed(record), renderer, "Be brief.", text_only=False)], renderer.end_latent)
    seen, trained = (renderer.decode(ids.tolist()) for ids in (layout.ids, layout.ids[layout.slots == Slot.CHOSEN]))
    assert "Kind." in trained and all(word in seen and word not in trained for word in ("guess", "look", "Rude."))
    assert "every reply is marked to take no loss" in convert([{"messages": poor}], form=form, ok=False)


def test_arrows_padding_is_no_part_of_a_tool_or_a_call(cli, tmp_path):
    def row(name, **arguments):
        calls = [{"function": {"name": name, "arguments": arguments}}]
        tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        return {"messages": [said("user", "Q"), said("assistant", "", tool_calls=calls)], "tools": [tool]}

    table = pyarrow.Table.from_pylist(rows := [row("stock", item="jam"), row("pack", jars="12")])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    clean = cli("data", "convert", write_rows(tmp_path / "a.jsonl", rows))
    assert cli("data", "convert", tmp_path / "a.parquet") == clean
    assert cli("data", "convert", write_rows(tmp_path / "padded.jsonl", table.to_pylist())) == clean
    assert '{"item": null}' in cli("data", "convert", write_rows(tmp_path / "b.jsonl", [row("stock", item=None)]))


def test_sft_reads_raw_logs_as_their_conversion(tmp_path):
    source = Source(path=str(write_rows(tmp_path / "logs.jsonl", [log(1), log(5)])))
    assert source.trajectories(PythonSettings()) == [*map(parsed, STORED)]


def test_only_built_in_tools_become_the_checkpoints(convert, base, tmp_path):
    inline = "<think>add them</think><python>1+1</python><result>2</result><answer>Two.</answer>"
    own_search = [said("assistant", "", tool_calls=[call("a", "search", words="x")]), said("tool", "y")]
    rows = [
        {"messages": [said("user", "Q"), said("assistant", inline)]},
        {"messages": [said("user", "Q"), *own_search], "tools": TOOLS},
    ]
    records = convert(rows, "--format", "chat")
    assert records[0]["tools"] == tool_schemas(["python"]) and records[0]["rounds"][1] == {"assistant": "Two."}
    assert records[0]["rounds"][0]["tool_calls"] == [{"name": "python", "arguments": {"code": "1+1"}, "result": "2"}]
    data = write_rows(tmp_path / "data.jsonl", records)
    agent_config = prepare(settings(base, data, tmp_path / "run", system_prompt=None)).agent_config
    assert (agent_config.format, agent_config.tools, agent_config.system_prompt) == ("chat", ("python",), None)


@pytest.mark.parametrize(
    ("turns", "fault"),
    [
        ([{"rounds": [{"assistant": "<latent>a</latent>"}]}], "outside a think block"),
        ([{"rounds": [{"assistant": "<think>a", "tool_calls": [LOOK]}]}], "never closed"),
        ([{"rounds": [{"assistant": "A", "tool_result": "r"}]}], "the `result` of one of"),
        ([{"rounds": [{"assistant": "A"}, {"assistant": "B"}]}], "only the last round"),
        ([{"rounds": [{"tool_calls": [{"name": "look"}]}, {"assistant": "B"}]}], "needs a `result`"),
        ([{"rounds": [{"tool_calls": [LOOK]}]}, {"question": "Q", "rounds": [{}]}], "a round after it"),
        ([{"rounds": [{}]}, {"rounds": [{}]}], "only the first turn"),
        ([{"rounds": [{"tool_calls": [LOOK | {"arguments": "x"}]}]}], "arguments"),
    ],
)
def test_a_chat_that_could_not_be_generated_is_an_error(turns, fault):
    with pytest.raises(InputError, match=f"^here.*{fault}"):
        parsed({"format": "chat", "turns": turns})


def test_a_version_1_row_may_have_any_format_column():
    assert parsed(EIGHT[0] | {"format_version": 1, "format": "chat"}) == parsed(EIGHT[0])


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "llama3_1", "smollm2", "gemma3", None])
def test_the_engine_generates_the_gold_episode_and_only_the_assistants_tokens_are_trained(template):
    renderer = chat.renderer_with(template)
    gold = gold_episode(parsed(STORED[0]), renderer, "Be brief.", text_only=False)
    results, asked, history = [ToolResult("sent"), ToolResult("lost")], [], ()
    for turn in gold.turns():
        sequence = Sequence(Request(turn.segments[0], Rules(), history=history), renderer, Span(), ["look"], 4096)
        for segment in turn.segments:
            for token in segment.ids if isinstance(segment, Text) else ():
                sequence.append_token(token, 0.0)
            if isinstance(segment, Thought):
                sequence.exit_span()
            while sequence.call:
                asked.append(sequence.call.argument)
                sequence.observe(results.pop(0))
        assert sequence.end == "eos"
        history = (*sequence.segments,)
    layout = lay_out([gold], renderer.end_latent)
    assert asked == [{"order": "1"}, {"order": "2"}]
    assert sequence.ids == layout.ids[layout.slots != Slot.THOUGHT].tolist()
    trained = renderer.decode(layout.ids[layout.slots == Slot.CHOSEN].tolist())
    assert all(words in trained for words in ("Hi.", "Wait.", "look", "1 is sent."))
    assert not any(words in trained for words in ("lost", "and 2?", "brief", "Does look"))
    assert len([*gold.of_type(Prompt)]) == 2 and len([*gold.of_type(Thought)]) == 2


def test_the_formats_cannot_be_mixed(base, eight, tmp_path):
    data = write_rows(tmp_path / "mixed.jsonl", [EIGHT[0], STORED[0]])
    with pytest.raises(InputError, match="both formats"):
        prepare(settings(base, data, tmp_path / "run"))
    with pytest.raises(InputError, match=r"validation\.data: the training data is in the chat format"):
        prepare(settings(base, SAMPLE / "trajectories.jsonl", tmp_path / "run", validation={"data": str(eight)}))


def test_annotating_keeps_the_calls_and_the_tools(cli, tmp_path):
    record = json.loads(json.dumps(STORED[0]).replace("check it again", "Look it up. Then think. So ask."))
    data = write_rows(tmp_path / "data.jsonl", [record])
    labelled = json.loads(cli("data", "annotate", data, "--model", SAMPLE / "final", "--share", 1))
    expected = json.dumps(record).replace(" So ask.</latent>", "</latent> So ask.")
    expected = expected.replace("<latent>then done</latent>", "then done")
    assert labelled | {"span_labels": None} == json.loads(expected) | {"span_labels": None}


@pytest.mark.skipif(not LOGS.exists(), reason="needs shared/cases")
def test_all_the_support_logs_convert_and_train(cli, tmp_path, logged):
    cli("data", "convert", LOGS, "--out", data := tmp_path / "logs.jsonl")
    assert "30 of 30 rows converted" in logged.text
    assert read_lines(data)[0]["turns"][0]["rounds"][0]["assistant"].endswith("</think>\n\nLet me look at both orders.")
    base = make_base(tmp_path / "base", max_position_embeddings=4096, num_hidden_layers=1)
    stages = {name: {"epochs": 1 if name == STAGES[0] else 0.1} for name in STAGES}
    validation = {"data": {"path": str(data), "limit": 2}, "generate": False}
    train(settings(base, data, tmp_path / "run", system_prompt=None, stages=stages, validation=validation))
    assert read_lines(tmp_path / "run" / "metrics.jsonl")[-1]["eval_loss"] > 0
    assert "30 of 30 rows kept" in logged.text
    agent_config = read_agent_config(tmp_path / "run" / "final")
    assert (agent_config.format, agent_config.tools) == ("chat", ()) and "Acme" in agent_config.system_prompt
