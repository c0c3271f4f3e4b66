"""These tests cover the token cache, and micro-batches packed to a token budget."""

import datasets
import pytest

from hybridlink.data.chunks import condense
from hybridlink.data.sources import Source
from hybridlink.data.trajectories import gold_episode
from hybridlink.errors import InputError
from hybridlink.model.checkpoint import load_model, load_renderer
from hybridlink.model.layout import lay_out
from hybridlink.training.sft import token_cache
from hybridlink.training.sft.examples import prepare, split_update
from hybridlink.training.sft.trainer import StageTrainer
from tests.support.sft import NO_SPAN, STAGES, settings
from tests.support.tiny import CHATML, EIGHT, make_base, read_lines, write_rows
from train_sft import train

ROWS = [*EIGHT, NO_SPAN, {"turns": EIGHT[:2]}, NO_SPAN | {"question": "half \ud83d a pair"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "hybridlink"


@pytest.fixture
def parsed(monkeypatch):
    """This lists the sources that have been read."""
    paths, read = [], Source.trajectories
    monkeypatch.setattr(Source, "trajectories", lambda self, python: paths.append(self.path) or read(self, python))
    return paths


def laid_out(episodes):
    layout = lay_out(episodes, 0)
    return layout.ids.tolist(), layout.slots.tolist(), layout.chunks, layout.lengths


@pytest.mark.parametrize("rows_per_process", [2000, 3], ids=["one process", "several"])
def test_cached_examples_equal_gold_episodes(base, tmp_path, monkeypatch, rows_per_process):
    monkeypatch.setattr(token_cache, "_ROWS_PER_PROCESS", rows_per_process)
    config = settings(base, write_rows(tmp_path / "a.jsonl", ROWS[:-1]), tmp_path, tokens_per_thought=3)
    renderer, _ = load_renderer(base)
    gold = [gold_episode(row, renderer, "Be brief.", False) for row in config.data[0].trajectories(config.python)]
    data = prepare(config)
    for stage, expected in [(STAGES[0], gold), (STAGES[1], condense(gold, renderer, 3))]:
        (examples,) = data.for_stage(stage).examples
        assert laid_out([*examples]) == laid_out(expected)
        assert examples.lengths == [episode.length for episode in expected]
    (examples,) = prepare(config.model_copy(update={"link": "lookahead"})).for_stage(STAGES[0]).examples
    as_text = [token for token in lay_out(gold, -2).ids.tolist() if token not in (renderer.latent, -2)]
    assert laid_out([*examples])[0] == as_text and examples.lengths == [example.length for example in examples]


def test_default_span_bounds_widen_to_what_the_data_teaches(base, eight, tmp_path):
    span = prepare(settings(base, eight, tmp_path, span={}, tokens_per_thought=3)).agent_config.span
    assert (span.min_steps, span.max_steps) == (1, 200)


def test_a_restart_reads_no_row_and_any_change_is_noticed(base, tmp_path, parsed, cache):
    data = write_rows(tmp_path / "a.jsonl", ROWS)

    def ids(model=base, **changes):
        return laid_out([*prepare(settings(model, data, tmp_path, **changes)).examples[0]])

    first = ids()
    assert ids(seed=1, batch_size=2) == first and len(parsed) == 1
    assert len(ids(max_length=max(first[3]) - 1)[3]) == len(first[3]) - 1 and len(parsed) == 1
    for path in cache.rglob("*.arrow"):
        path.write_bytes(path.read_bytes()[:100])
    assert ids() == first and len(parsed) == 2
    other = make_base(tmp_path / "other", "qwen3", template=None)
    changed = [
        ids(system_prompt="No."),
        ids(text_only=True),
        ids(text_share=0.5),
        ids(text_share=0.5, seed=1),
        ids(other),
    ]
    data.write_text(data.read_text().replace("Plan", "Plus"))
    assert len({str(result) for result in [first, *changed, ids()]}) == 7


def test_the_odd_unusable_row_is_dropped_and_named_at_every_start(base, tmp_path, logged):
    unclosed = {"question": "Q", "rounds": [{"assistant": "<think><latent>1"}]}
    data = write_rows(tmp_path / "a.jsonl", [*EIGHT, unclosed, *EIGHT])
    for _ in range(2):
        logged.clear()
        assert len(prepare(settings(base, data, tmp_path)).examples[0]) == 16
        (warning,) = [message for message in logged.messages if "are unusable" in message]
        assert "1 of 17 rows" in warning and "line 9" in warning and "never closed" in warning
    config = settings(base, data, tmp_path)
    with pytest.raises(InputError, match=r"line 9.*max_unusable"):
        prepare(config.model_copy(update={"data": (Source(path=str(data), max_unusable=0.01),)}))


@pytest.mark.parametrize(
    ("size", "tokens", "passes"), [(None, None, 4), (None, 99, 1), (None, 25, 2), (1, 99, 4), (4, 10, 4), (2, None, 2)]
)
def test_both_limits_on_a_micro_batch_hold(tmp_path, size, tokens, passes):
    config = settings("model", "data", tmp_path, micro_batch_size=size, micro_batch_tokens=tokens)
    assert [*map(len, split_update([10] * 8, config, ranks=2, batch_size=8))] == [passes] * 2


def test_micro_batches_keep_to_the_token_budget_and_change_no_loss(base, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "a.jsonl", ROWS[:-1])
    train(settings(base, data, tmp_path / "whole"))
    passes, terms = [], StageTrainer._terms

    def noting(self, batch, *more):
        passes.append([episode.length for episode in batch.items])
        return terms(self, batch, *more)

    monkeypatch.setattr(StageTrainer, "_terms", noting)
    budget = 2 * max(prepare(settings(base, data, tmp_path)).examples[0].lengths[:8])
    train(settings(base, data, tmp_path / "packed", micro_batch_size=None, micro_batch_tokens=budget))
    whole, packed = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("whole", "packed"))
    assert all(sum(lengths) <= budget for lengths in passes) and sum(map(len, passes)) == 3 * 2 * 10
    assert len(packed) < len(passes) < 3 * 2 * 10
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in packed] == pytest.approx([row[key] for row in whole], rel=1e-3)
    assert all(row["tokens_per_second"] > 0 and row["peak_memory_gib"] > 0 and "mfu" not in row for row in packed)


def test_the_chat_template_gets_its_arguments_and_the_cache_tells_them_apart(eight, tmp_path):
    base = make_base(tmp_path / "base", template="{{ greeting | default('') }}" + CHATML)
    tokenizer = load_model(base, new_link=True).renderer.tokenizer
    for kwargs, start in (({}, "<|im_start|>"), ({"greeting": "Hello"}, "Hello<|im_start|>")):
        (examples,) = prepare(settings(base, eight, tmp_path, chat_template_kwargs=kwargs)).examples
        assert tokenizer.decode(examples[0].segments[0].ids).startswith(start)
    validated = settings(base, eight, tmp_path, chat_template_kwargs=kwargs, validation={"data": str(eight)})
    assert validated.validation.rules.chat_template_kwargs == kwargs
