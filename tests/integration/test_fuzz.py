"""Our parsers are fuzzed with text made of their own tags. `FUZZ=20000` draws more examples, and new ones each time."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hybridlink import markup
from hybridlink.config.generation import Rules, Span
from hybridlink.data.io.rows import make_row
from hybridlink.data.trajectories import gold_episode, parse_trajectory
from hybridlink.episode import Observation, Text, Thought
from hybridlink.errors import InputError
from hybridlink.model.anchors import add_anchor_tokens
from hybridlink.model.renderer import Renderer
from rewards.scorers.exact import exact_score
from rewards.scorers.extraction import prediction, strict_prediction
from rewards.scorers.numbers import plain_number
from rewards.scorers.registry import choice_score, qa_score
from rollout.engine.sequence import Mode, Request, Sequence
from tests.support.tiny import make_tokenizer
from tools.base import ToolResult

TAGS = [*markup.ANCHORS, *(f"<{end}{tag}>" for tag in (*markup.CALL_TAGS, "result", "answer") for end in ("", "/"))]
BITS = ["\\boxed{", "{", "}", "\\", "$", "```", "```python\n", "def f(", "answer is ", "#### ", "(A)", "B", " or "]
BITS += ["1", "0", ",", ".", "/", "e", "-", "<", ">", " ", "\n", '{"name": "clock"}', "<|im_end|>", "\\text{", "é"]


def soup(pieces=(*TAGS, *BITS), size=12):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=size).map("".join)


@pytest.fixture(scope="module")
def renderer():
    tokenizer = make_tokenizer()
    add_anchor_tokens(tokenizer)
    return Renderer(tokenizer)


@st.composite
def rounds(draw):
    """Draw rounds that are well formed, except for the text in their parts."""
    parts = soup([*BITS * 4, *TAGS], 2)
    call = draw(st.sampled_from(["<python>%s</python>", "<search>%s</search>", '<tool>{"name": "clock"}</tool>%s']))
    first = f"<think>{draw(parts)}<latent>a{draw(parts)}</latent></think>{draw(parts)}{call % draw(parts)}"
    return [{"assistant": first, "tool_result": draw(soup())}, {"assistant": draw(parts)}]


@given(rounds())
@example([{"assistant": "<python>1<think></python>", "tool_result": ""}, {"assistant": ""}])
def test_a_trajectory_is_refused_or_is_what_the_engine_would_make_of_its_tokens(renderer, steps):
    try:
        trajectory = parse_trajectory(make_row({"question": "Q", "rounds": steps}, "here"))
        gold = gold_episode(trajectory, renderer, None, text_only=False)
    except InputError:
        return
    rules = Rules(loop_window=0, think_guard=False, result_guard=False)
    sequence = Sequence(Request(gold.segments[0], rules), renderer, Span(), ["python", "search", "clock"], 4096)
    for segment in gold.segments[1:]:
        if isinstance(segment, Text):
            for token in segment.ids:
                assert sequence.mode is Mode.TEXT and not (token == renderer.latent and sequence.logit_mask & 4)
                sequence.append_token(token, 0)
        elif isinstance(segment, Thought):
            assert sequence.mode is Mode.LATENT
            sequence.exit_span()
        else:
            assert sequence.call == trajectory.turns[0].rounds[0].call
            sequence.observe(ToolResult(trajectory.turns[0].rounds[0].output))
    episode = sequence.episode()
    assert (episode.end, episode.output) == ("eos", gold.output)
    assert [*episode.of_type(Observation)] == [*gold.of_type(Observation)]


@given(soup(), st.sampled_from(markup.CALL_TAGS))
def test_a_call_has_an_argument_or_a_reason(text, tag):
    call = markup.parse_call(f"{text}</{tag}>", tag)
    assert (call.argument is None) == bool(call.problem)


@given(soup(), st.dictionaries(st.text(max_size=3), st.integers() | soup(BITS), max_size=3))
def test_a_json_call_is_found_after_any_text(before, arguments):
    text = f"{before}<tool>{json.dumps({'name': 'clock', 'arguments': arguments})}</tool>"
    assert markup.parse_call(text, "tool") == markup.Call("clock", arguments)


@given(soup())
def test_a_result_holds_no_tag_and_no_control_token(renderer, output):
    observation = renderer.observation(output, "python")
    assert not {*observation.ids} & {*renderer.anchors, *renderer.stop_ids}
    assert not any(tag in markup.unwrap_result(observation.text) for tag in TAGS)


@given(soup(size=20))
def test_any_output_gives_an_answer_or_none(output):
    for kind in ("math", "choice", "qa", "exact", "code"):
        answer = prediction(output, kind)
        assert answer is None or answer.strip()
    assert all(part in output for part in (strict_prediction(output) or "").split(", "))


@given(soup(BITS), st.integers(0, 999))
def test_an_answer_block_counts_whatever_was_thought(thought, number):
    output = f"<think>{thought}</think><answer>\\boxed{{{number}}}</answer>"
    assert prediction(output, "math") == strict_prediction(output) == str(number)


@given(soup(BITS), soup(BITS))
def test_scores_stay_between_0_and_1(answer, gold):
    assert all(0 <= scorer(answer, gold) <= 1 for scorer in (choice_score, qa_score, exact_score))
    number = plain_number(answer)
    assert number is None or plain_number(str(number)) == number
