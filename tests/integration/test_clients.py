"""Agent frameworks and lm-eval, from the `clients` extra, drive the server as their users would set them up."""

import asyncio
import gzip
import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import yaml

from hybridlink.model.agent_config import AgentConfig
from hybridlink.training.sft.config import SFTConfig
from tests.support.server import scripted, serving
from tests.support.tiny import EIGHT, SHARED, make_model, write_rows
from tests.support.vllm import CPU_BUILD, needs_vllm
from train_sft import train

pytestmark = pytest.mark.slow
QUESTION, CODE, ANSWER = "What is 3 plus 4?", "print(3+4)", "\\boxed{7}"
SYSTEM = "Use <python>...</python>"  # The prompt then omits a framework's wording, which the toy has not seen.
OPTIONS = ["--tools", "none", "--budget", 100, "--answer-tags", "false"]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    off = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    off |= {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "OPENAI_API_KEY": "none",
    }
    for name, value in off.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def caller(trained, tmp_path_factory):
    """Train a model that thinks latently and then calls `python`."""
    folder = tmp_path_factory.mktemp("clients")
    stages = {
        "format_activation": {"epochs": 0},
        "hybridlink_activation": {"epochs": 0},
        "self_conditioned": {"epochs": 60, "lr": 1e-3},
    }
    data, span = write_rows(folder / "rows.jsonl", EIGHT[1:2]), {"min_steps": 2, "max_steps": 20}
    settings = {"system_prompt": SYSTEM, "stages": stages, "span": span, "batch_size": 1, "micro_batch_size": 1}
    train(SFTConfig(model=str(trained), data=str(data), output=folder / "run", **settings))
    return folder / "run/final"


@pytest.fixture(scope="module")
def server(caller, tmp_path_factory):
    with serving(caller, tmp_path_factory.mktemp("server"), *OPTIONS) as server:
        yield server


@pytest.fixture
def python():
    def python(code: str) -> str:
        """Run Python code."""
        python.calls.append(code)
        return "7"

    python.calls = []
    return python


def there_and_back(server, python, stream=False):
    """Return the usage of the request that ends with the call, and of the one that brings its result."""

    def complete():
        options = {"model": "any", "messages": messages, "tools": tools}
        if not stream:
            return server.client.chat.completions.create(**options)
        with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as chunks:
            return chunks.get_final_completion()

    parameters = {"type": "object", "properties": {"code": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "python", "parameters": parameters}}]
    messages = [{"role": "user", "content": QUESTION}]
    first = complete()
    (call,) = first.choices[0].message.tool_calls
    result = python(**json.loads(call.function.arguments))
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    second = complete()
    assert (python.calls.pop(), second.choices[0].message.content) == (CODE, ANSWER)
    assert first.usage.latent_steps and second.usage.latent_steps
    return first.usage, second.usage


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_goes_through_its_tool_and_back(server, python, stream):
    first, second = there_and_back(server, python, stream)
    assert second.prompt_tokens_details.cached_tokens == first.total_tokens - 1


@needs_vllm
def test_the_thoughts_last_through_a_clients_call_on_vllm(server, caller, python, tmp_path):
    with serving(caller, tmp_path, *OPTIONS, "--backend", "vllm", env=CPU_BUILD) as on_vllm:
        assert there_and_back(on_vllm, python)[1].prompt_tokens == there_and_back(server, python)[1].prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_openai_agents_goes_through_its_tool_and_back(server, python, route, stream):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", max_retries=0) as client:
            settings = agents.ModelSettings(include_usage=True)
            model, tools = getattr(agents, route)("any", client), [agents.function_tool(python)]
            agent = agents.Agent("adder", instructions=SYSTEM, model=model, tools=tools, model_settings=settings)
            if not stream:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    first, second = (response.usage for response in result.raw_responses)
    assert (python.calls, result.final_output) == ([CODE], ANSWER)
    assert second.input_tokens_details.cached_tokens == first.total_tokens - 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("responses", [False, True])
def test_langchain_goes_through_its_tool_and_back(server, python, responses, stream):
    chat_openai = pytest.importorskip("langchain_openai").ChatOpenAI
    tool = pytest.importorskip("langchain_core.tools").tool(python)
    options = {"use_responses_api": responses, "streaming": stream, "stream_usage": True, "max_retries": 0}
    model = chat_openai(model="any", base_url=f"{server.url}/v1", **options).bind_tools([tool])
    first = model.invoke([("user", QUESTION)])
    second = model.invoke([("user", QUESTION), first, *map(tool.invoke, first.tool_calls)])
    assert (python.calls, second.text) == ([CODE], ANSWER)
    assert second.usage_metadata["input_token_details"]["cache_read"] == first.usage_metadata["total_tokens"] - 1


def test_lm_eval_scores_gsm8k_rows(tmp_path):
    if not (package := importlib.util.find_spec("lm_eval")):
        pytest.skip("lm-eval is not installed")
    rows = [{"question": f"Ann has {n} pens and buys 2. How many?", "answer": f"#### {n + 2}"} for n in (1, 5, 9)]
    if (real := SHARED / "gsm8k/test.jsonl.gz").exists():
        with gzip.open(real) as lines:
            rows += map(json.loads, itertools.islice(lines, 3))
    data = str(write_rows(tmp_path / "rows.jsonl", rows))
    task = {"include": str(Path(package.origin).parent / "tasks/gsm8k/gsm8k.yaml"), "task": "local_gsm8k", "tag": []}
    task |= {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"train": data, "test": data}},
    }
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(task))
    model = make_model(tmp_path / "base", max_position_embeddings=4096)
    model.agent_config = AgentConfig()
    with scripted(model) as server:
        # Right for one row whatever the order, unless lm-eval's stop string or the think block lets another number in.
        server.say(*["<think>#### 1<latent></think>#### 7\nQuestion: #### 2$"] * len(rows))
        command = [sys.executable, "-m", "lm_eval", "--model", "local-chat-completions", "--apply_chat_template"]
        command += ["--model_args", f"model=any,base_url={server.url}/v1/chat/completions,max_retries=1"]
        command += ["--tasks", tmp_path / "task.yaml", "--num_fewshot", "1", "--output_path", tmp_path / "out"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    (written,) = tmp_path.glob("out/*/results_*.json")
    scores = json.loads(written.read_text())["results"]["local_gsm8k"]
    assert scores["exact_match,strict-match"] == scores["exact_match,flexible-extract"] == pytest.approx(1 / len(rows))
