"""RL, evaluation, teams, `Agent` and the server all share this loop over tool calls and turns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Episode, Thought
from hybridlink.markup import THINK
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.formats import format_of
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.messages import Message, read_messages, read_schemas
from hybridlink.model.reading import ThoughtReader
from hybridlink.model.renderer import Renderer
from hybridlink.model.schemas import as_trained, tool_schemas
from rollout.engine.async_engine import AsyncEngine, OnStep
from rollout.engine.sequence import Mode, Request, Sequence
from rollout.envs.base import CallDeferred, Environment, ToolEnvironment
from tools.base import Tool, ToolResult
from tools.environments.base import EnvironmentFailed

Question = str | Iterable[Mapping[str, Any]]  # A question is a text or a list of OpenAI's messages.
_CHARACTERS_PER_POSITION = 16  # This is several times what a token holds in any ordinary text.
_REPLIED = ("eos", "stop")  # A turn that was cut short has no reply to respond to.


class Policy(Protocol):
    """The loop needs this much of an `AsyncEngine`. A remote endpoint has it too, with sequences of its own kind."""

    model: Any

    def add(self, request: Request, tools: Collection[str], keep: bool, after: Any) -> Any: ...

    async def generate(self, sequence: Any, on_step: OnStep | None) -> None: ...

    def drop(self, sequence: Any) -> None: ...


def make_request(
    model: HybridModel,
    question: Question,
    rules: Rules,
    sampling: Sampling,
    seed: int,
    system: str | None = None,
    tools: Iterable[Mapping[str, Any]] | None = None,
) -> Request:
    """Render a first turn as the checkpoint was trained to see it. A model without a trained link stays in text.

    `question` may be OpenAI's messages, whose system message replaces `system`. `tools` are JSON schemas for the
    prompt to show; with them, a model that HybridSFT has not touched calls tools as its chat template does.
    """
    schemas = None if tools is None else read_schemas(tools)
    agent_config = model.agent_config or AgentConfig(text_only=True, format="chat" if schemas else "paper")
    if schemas is None:
        schemas = tool_schemas(agent_config.tools) if agent_config.format == "chat" else []
    schemas = as_trained(schemas, agent_config.tool_schemas)
    messages: list[Message] = (
        [{"role": "user", "content": question}] if isinstance(question, str) else read_messages(question)
    )
    system = agent_config.system_prompt if system is None else system
    if has_own := bool(messages and messages[0]["role"] == "system"):
        system = messages.pop(0)["content"]
    if (system := agent_config.with_density(system, rules.density)) or has_own:
        messages.insert(0, {"role": "system", "content": system})
    context = min(model.max_context, rules.max_context or model.max_context)
    render = format_of(model.renderer, agent_config.format, rules.chat_template_kwargs).prompt
    start = [message | {"content": message["content"][: _CHARACTERS_PER_POSITION * context]} for message in messages]
    prompt = render(start, schemas)
    if start != messages:  # If the starts alone overflow, tokenising the rest would only hold up the batch.
        overflows, text = len(prompt.ids) > 2 * context, question if isinstance(question, str) else prompt.text
        prompt = replace(prompt, text=text) if overflows else render(messages, schemas)
    rules = rules.model_copy(update={"text_only": rules.text_only or agent_config.text_only})
    return skip_thinking_if_off(model, Request(prompt, rules, sampling, seed))


def skip_thinking_if_off(model: HybridModel, request: Request) -> Request:
    """With `enable_thinking: false`, a checkpoint that has learnt to begin with a think block gets an empty one."""
    if request.rules.may_think or not model.agent_config or THINK in model.agent_config.untrained_anchors:
        return request
    return replace(request, prompt=model.renderer.with_empty_think_block(request.prompt))


async def run_episode(
    engine: Policy,
    env: Environment,
    request: Request | Callable[[str], Request],
    max_replies: int = 30,
    on_turn: OnStep | None = None,
    on_step: OnStep | None = None,
) -> Episode:
    """Reset the environment, take turns with it on one KV cache, and ask it for the reward.

    A callable `request` gets the text that `reset` returned. `on_turn` gets each turn's sequence before it starts.
    """
    sequence = None
    try:
        opening = await env.reset()
        turn = request if isinstance(request, Request) else request(opening or "")
        for reply in range(1, max_replies + 1):
            sequence = engine.add(turn, env.tools, keep=True, after=sequence)
            if on_turn:
                on_turn(sequence)
            episode = await run_turn(engine, env, sequence, on_step)
            if episode.end not in _REPLIED or (message := await env.respond(episode.last_turn())) is None:
                break
            if reply == max_replies:
                episode.end = "max_turns"
            turn = next_turn(sequence, message, replace(turn, seed=sequence.rng.getrandbits(62)))
            turn = skip_thinking_if_off(engine.model, turn)
        assert sequence is not None
        engine.drop(sequence)
        sequence = None
        episode.reward = await env.reward(episode)
        return episode
    finally:
        if sequence:
            engine.drop(sequence)
        env.close()


async def run_turn(engine: Policy, env: Environment, sequence: Sequence, on_step: OnStep | None = None) -> Episode:
    """Generate the turn that `engine.add` admitted, answering its tool calls, and return the episode so far."""
    await engine.generate(sequence, on_step)
    while sequence.mode is Mode.WAITING:
        assert sequence.call is not None
        try:
            result = await env.call(sequence.call)
        except CallDeferred:
            sequence.pause()
        except EnvironmentFailed as error:
            sequence.fail(error)
        except Exception as error:  # A tool that throws costs only its own call.
            sequence.observe(ToolResult(f"{type(error).__name__}: {error}", "failed"))
        except BaseException:
            engine.drop(sequence)
            raise
        else:
            sequence.observe(result)
        await engine.generate(sequence, on_step)
    return sequence.episode()


def next_turn(last: Sequence, message: str, like: Request) -> Request:
    """Build the request that follows a finished turn with a user's message, with the settings of `like`."""
    return replace(like, history=(*last.segments,), prompt=last.follow_up(message))


def with_readings(episode: Episode, reader: ThoughtReader, renderer: Renderer) -> Episode:
    """Decode the episode's thoughts into its `thoughts`. A merged thought gives its exact tokens."""
    segments = [
        replace(part, readings=tuple(renderer.decode(reading.ids) for reading in reader.read_thought(part)))
        if isinstance(part, Thought) and part.latents is not None and part.steps
        else part
        for part in episode.segments
    ]
    return replace(episode, segments=segments)


def generate(engine: AsyncEngine, requests: Iterable[Request], tools: Iterable[Tool] = ()) -> list[Episode]:
    """Run one episode for each request from synchronous code, and return them in order."""
    env = ToolEnvironment(tools, engine.settings.tool_threads)
    return engine.gather(run_episode(engine, env, request) for request in requests)
