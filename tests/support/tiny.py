"""The tests share these tiny real models, tokenizers and small helpers."""

import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hybridlink.data.io.rows import make_row
from hybridlink.data.trajectories import gold_episode, parse_trajectory
from hybridlink.episode import Observation, Text, Thought
from hybridlink.model.agent_config import AgentConfig, LookaheadConfig
from hybridlink.model.checkpoint import load_model, save_model
from hybridlink.model.weights import weights_to_save
from hybridlink.training.rl.config import RLConfig
from tools.base import ToolResult

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
PACKERS = [None, *["mkl"] * torch.backends.mkl.is_available(), *["onednn"] * torch.backends.mkldnn.is_available()]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Qwen3's thinking templates, it drops the thinking of earlier turns and opens a think block for the reply.
REWRITING = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n", "assistant\n<think>\n"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML

_CORPUS = [
    "<python>print(12+34)</python><result>46</result><answer>\\boxed{46}</answer>",
    "system user assistant What is the sum? Plan: add check it again then done plus times Be brief.",
]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_GROUPED = {**_SIZES, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "gemma2": {**_GROUPED, "sliding_window": 12, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {**_GROUPED, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # BLOOM lacks the attention interface.
}


def make_tokenizer(template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([line.translate(str.maketrans("", "", "0123456789")) for line in _CORPUS], trainer)
    end = "<|im_end|>" if template else "<|endoftext|>"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, chat_template=template)


def make_base(folder, family="llama", tied=True, template=CHATML, spare_rows=0, **overrides):
    """Save a random model in the folder layout of a pretrained one."""
    torch.manual_seed(0)
    tokenizer = make_tokenizer(template)
    settings = {**FAMILIES.get(family, {}), "initializer_range": 0.12, "tie_word_embeddings": tied, **overrides}
    ids = {"bos_token_id": 0, "pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer) + spare_rows, **ids, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_model(folder, **options):
    return load_model(make_base(folder, **options), "cpu", new_link=True)


def make_lookahead_model(folder, max_chunk=4, **options):
    """Make a random model with an untrained lookahead link, whose probabilities range from about 0.1 to 0.9."""
    model = make_model(folder, **options)
    shape = LookaheadConfig.of(model.renderer, range(0, model.renderer.size, 2), width=32, layers=2, window=24)
    span = {"min_steps": 1, "max_steps": 12}
    model.adopt(AgentConfig(lookahead=shape, tokens_per_thought=max_chunk, confidence=0.3, span=span))
    ids = torch.arange(64)
    with torch.no_grad():
        model.link.initialise(model.embedder, model.hidden(model.embed(ids), [len(ids)]))
        model.link.output_proj.weight *= 4
        model.link.merger.down_proj.weight.normal_(std=0.05)
    return model


def save(model, folder):
    folder.mkdir(parents=True)
    save_model(model, weights_to_save(model, torch.float32), folder)
    return folder


def favour(model, boosts):
    """Make a random model likely to choose some tokens, through a bias on the head."""
    bias = torch.zeros(len(model.head.weight))
    for token, boost in boosts.items():
        bias[token] = boost
    model.head.bias = torch.nn.Parameter(bias.to(model.head.weight))


def restless(model):
    """Make a random model open think blocks and spans often, leave spans by itself, and seldom stop."""
    renderer = model.renderer
    favour(
        model,
        dict.fromkeys([renderer.think, renderer.latent, renderer.end_latent], 5) | dict.fromkeys(renderer.stop_ids, -9),
    )
    return model


def sum_row(a, b):
    """Return a trajectory with two spans and a tool call between them."""
    first = f"<think>Plan:<latent> add {a} plus {b}</latent></think><python>print({a}+{b})</python>"
    last = f"<think>then<latent> check it again</latent></think><answer>\\boxed{{{a + b}}}</answer>"
    rounds = [{"assistant": first, "tool": "python", "tool_result": f"<result>{a + b}</result>"}, {"assistant": last}]
    return {"question": f"What is {a} plus {b}?", "rounds": rounds, "answer": str(a + b)}


EIGHT = [sum_row(a, b) for a, b in [(1, 2), (3, 4), (5, 1), (7, 8), (9, 3), (2, 6), (4, 9), (8, 2)]]


def gold(model, row, text_only=False, system=None):
    return gold_episode(parse_trajectory(make_row(row, "test")), model.renderer, system, text_only)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_episode(first, second, tolerance=1e-4):
    assert (first.end, [*map(type, first.segments)]) == (second.end, [*map(type, second.segments)])
    for ours, theirs in zip(first.segments, second.segments, strict=True):
        if isinstance(ours, Thought):
            assert (ours.exit, ours.steps) == (theirs.exit, theirs.steps)
            torch.testing.assert_close(ours.latents, theirs.latents, atol=tolerance, rtol=0)
        else:
            assert ours.ids == theirs.ids
        if isinstance(ours, Text):
            torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=10 * tolerance, rtol=0)


def calls(episode):
    return [(result.tool, result.text, result.status) for result in episode.of_type(Observation)]


class Adder:
    """This `python` tool does the sums of `sum_row`, for tests that are not about the sandbox."""

    name, description = "python", "adds"

    def __call__(self, argument):
        return ToolResult(str(sum(int(digit) for digit in argument if digit.isdigit())))


@contextlib.contextmanager
def files_limited_to(size):
    """Writes beyond this size really fail, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command_line(*arguments):
    return [sys.executable, "-P", "-m", "hybridlink", *map(str, arguments)]


def hybridlink(*arguments, stdin=None, ok=True, env=None, cwd=None):
    """Run the command in a new process."""
    environment = os.environ | (env or {})
    done = subprocess.run(
        command_line(*arguments), input=stdin, capture_output=True, text=True, env=environment, cwd=cwd, timeout=900
    )
    assert (done.returncode == 0) == ok, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def final_weights(run):
    return load_file(run / "final" / "model.safetensors") | load_file(run / "final" / "hybridlink.safetensors")


def assert_same_weights(first_run, second_run, tolerance):
    torch.testing.assert_close(final_weights(first_run), final_weights(second_run), atol=tolerance, rtol=0)


def write_config(path, config):
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return path


def rl_settings(trained, data, output, **changes):
    """Sampling is hot enough that the model which knows its episodes by heart errs in most groups."""
    values = {"model": str(trained), "data": str(data), "output": output, "steps": 2, "lr": 1e-4, "temperature": 1.4}
    values |= {"prompts_per_step": 3, "group_size": 4, "minibatches": 2, "rules": {"budget": 90, "max_context": 256}}
    return RLConfig(**values | {"python": {"sandbox": "monty"}} | changes)


_NOT_REPEATED = ("seconds", "per_second", "memory_gib", "mfu", "replaced_workers", "fallback_routes", "clip_fraction")


def assert_same_training(run, expected_run, start):
    """Check for equal metrics at every step, and for weights that moved from `start` in the same way.

    Rounding differs with the batch, and Adam turns noise in a gradient near 0 into a full step. So the weights are
    compared as a whole, against how far they moved.
    """
    for row, expected in zip(*(read_lines(folder / "metrics.jsonl") for folder in (run, expected_run)), strict=True):
        assert row.pop("stage", None) == expected.pop("stage", None)
        compared = [key for key in expected if not key.endswith(_NOT_REPEATED)]
        assert {key: row[key] for key in compared} == pytest.approx(
            {key: expected[key] for key in compared}, 2e-3, 1e-4
        )
    ours, theirs, before = final_weights(run), final_weights(expected_run), load_file(start / "model.safetensors")
    assert {name: value.shape for name, value in ours.items()} == {name: value.shape for name, value in theirs.items()}
    moved = torch.nn.utils.get_total_norm([theirs[name] - value for name, value in before.items()])
    apart = torch.nn.utils.get_total_norm([ours[name] - value for name, value in theirs.items()])
    assert moved > 1e-3 and apart < 0.01 * moved, (moved, apart)


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def left_over(processes, patience=30):
    """Return the processes that do not end by themselves, and kill them."""
    deadline = time.monotonic() + patience
    while (left := [*filter(_alive, processes)]) and time.monotonic() < deadline:
        time.sleep(0.2)
    for process in left:
        process.kill()
    return left


def kill_when(path, *arguments, how=signal.SIGKILL, whole_tree=False, env=None):
    """Run the command until `path` appears, then signal it. Check that none of its processes is left."""
    with tempfile.TemporaryFile("w+") as log:
        env = os.environ | (env or {})
        process = psutil.Popen(command_line(*arguments), stdout=log, stderr=log, env=env)
        children, deadline = set(), time.monotonic() + 600
        try:
            while not path.exists() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
            if process.poll() is None:
                process.suspend()
                children = process.children(recursive=True)
                for target in [*(children if whole_tree else ()), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        target.send_signal(how)
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()
            process.wait(300)
        finally:
            left = left_over([process, *children])
        log.seek(0)
        output = log.read()
    assert path.exists() and not left, (left, output[-5000:])
    return output
