"""vLLM's own server and llama.cpp load an export as a plain model, and give our text mode."""

import json
import runpy

import pytest
import torch

from benchmarks.stacks.servers import CONVERTER, HAS_LLAMA_CPP, llama_server, vllm_server
from hybridlink.config.generation import Rules
from hybridlink.data.io.rows import make_row
from hybridlink.data.trajectories import gold_episode, parse_trajectory
from hybridlink.episode import Text
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import load_model
from hybridlink.model.export import export_model
from hybridlink.model.layout import Slot
from hybridlink.model.messages import to_messages
from rollout import Agent
from tests.support.chat import SAMPLE, TOOLS
from tests.support.tiny import read_lines, save
from tests.support.vllm import needs_vllm

pytestmark = pytest.mark.slow
QUESTION = [{"role": "user", "content": "5 and 6?"}]


def look(order: str):
    """Does look."""
    return "sent"


@pytest.fixture(scope="module")
def agent(base, tmp_path_factory):
    """Return an export that thinks and calls a tool, and our episode in text. It would rather open a span."""
    folder, model = tmp_path_factory.mktemp("plain"), load_model(base, "cpu", new_link=True)
    model.agent_config = AgentConfig(format="chat", system_prompt="Be brief.", span={"max_steps": 4})
    record = read_lines(SAMPLE / "trajectories.jsonl")[1]
    del record["turns"][1]["rounds"][0]["tool_calls"][1]  # llama.cpp 8646 ends a reply after its first call.
    trajectory = parse_trajectory(make_row(record | {"turns": record["turns"][1:]}, "here"))
    layout = model.lay_out([gold_episode(trajectory, model.renderer, "Be brief.", text_only=True)])
    chosen, optimizer = layout.where(Slot.CHOSEN), torch.optim.Adam(model.backbone.parameters(), 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        states = model.hidden(model.embed(layout.ids), layout.lengths)[chosen - 1]
        (-model.head(states, layout.ids[chosen], torch.zeros_like(chosen)).mean()).backward()
        optimizer.step()
    model.head.weight.data[model.renderer.latent] = states[1].detach()  # This is the state after `<think>`.
    export_model(save(model, folder / "saved"), folder / "export")
    ours = Agent.from_pretrained(folder / "export", tools=[look])
    assert ours.run(QUESTION, rules=Rules(budget=10)).latent_steps
    return folder / "export", ours.run(QUESTION, rules=Rules(budget=200, text_only=True))


def assert_gives_our_text_mode(client, episode):
    def ask(messages, **options):
        options = {"model": "agent", "tools": TOOLS[:1], "temperature": 0, "max_tokens": 200} | options
        return client.chat.completions.create(messages=messages, **options)

    first, last = episode.of_type(Text)
    *_, asking, result, _ = to_messages(episode)
    assert first.text.startswith("<think>") and asking["reasoning_content"] == "check it again"
    reply = ask([{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}])
    message = reply.choices[0].message
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(episode.segments[0].ids), len(first.ids))
    assert message.content.strip() == first.text.partition("<tool_call>")[0].strip()
    (call,) = message.tool_calls
    parsed = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
    assert parsed == asking["tool_calls"][0]["function"]
    exchange = [*QUESTION, message.model_dump(exclude_none=True), result | {"tool_call_id": call.id}]
    assert ask(exchange).choices[0].message.content == last.text
    for seed in range(4):
        sampled = ask(QUESTION, temperature=1, seed=seed, max_tokens=3, logprobs=True).choices[0].logprobs.content
        assert sampled[0].token == "<think>" and sampled[1].token not in ("", "<latent>")


@needs_vllm
def test_vllms_server_gives_our_text_and_parses_our_calls(agent):
    export, episode = agent
    with vllm_server(export, "--enable-auto-tool-choice", "--tool-call-parser=hermes") as client:
        assert_gives_our_text_mode(client, episode)


@pytest.mark.skipif(not HAS_LLAMA_CPP, reason="no llama-server and convert_hf_to_gguf.py on the PATH")
def test_llama_cpp_gives_our_text_and_parses_our_calls(agent, tmp_path):
    export, episode = agent
    gguf = pytest.importorskip("gguf")

    class TinyQwen3(runpy.run_path(CONVERTER)["Qwen3Model"]):
        model_arch = gguf.MODEL_ARCH.QWEN3

        def get_vocab_base_pre(self, _):
            """The converter knows only published tokenizers. The tiny one splits words as GPT-2's does."""
            return "gpt-2"

    TinyQwen3(export, gguf.LlamaFileType.ALL_F32, tmp_path / "agent.gguf").write()
    with llama_server(tmp_path / "agent.gguf") as client:
        assert_gives_our_text_mode(client, episode)
