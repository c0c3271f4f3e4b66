"""`eval --model URL` runs episodes on an OpenAI-compatible endpoint, with our tools and environments."""

import functools
import re
from collections.abc import Collection, Coroutine, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import openai

from eval.runner.endpoint_turn import EndpointTurn
from eval.runner.methods import solve, with_instruction
from eval.runner.options import EvalOptions
from eval.tasks.task import Task
from hybridlink.data.problems import Problem
from hybridlink.data.toolbox import sandbox_name
from hybridlink.episode import Episode, Prompt
from hybridlink.errors import InputError, RunStopped
from hybridlink.model.messages import read_messages, read_schemas
from hybridlink.utils.endpoints import client_options, without_key
from hybridlink.utils.results import Record
from rollout.engine.sequence import Mode, Request
from rollout.envs.base import ToolEnvironment
from rollout.event_loop import EventLoop, run_bounded
from rollout.loading import agent_tools
from tools.environments.environments import Environments

_OVERFLOW = re.compile(r"(?i)context[ _](?:length|size|window)|prompt is too long")  # Servers share no code for it.
_FILTERED = ("content_filter", "content_policy_violation", "invalid_prompt")
_BROKEN = ("error", "abort")  # With these finish reasons, the server gave up on a reply that it had begun.


class Endpoint:
    """An endpoint is a worker to the evaluation, and an engine to `run_episode`.

    If a request fails after its retries, the episodes under way finish and `RunStopped` is raised. So an outage is
    never stored as an episode.
    """

    model: Any = SimpleNamespace(agent_config=None)  # Like a plain chat model, it is shown every tool's schema.

    def __init__(self, model: str, options: EvalOptions, environments: Environments | None) -> None:
        """`model` is URL#NAME, or the URL alone if it serves one model."""
        self._url, _, name = model.partition("#")
        self._options, self._environments, settings = options, environments, options.endpoint
        self._tools = ToolEnvironment(agent_tools(options, None, environments), options.engine.tool_threads)
        self._loop = EventLoop("endpoint")
        connection = client_options(self._url, settings.key_env)
        self._client = openai.AsyncOpenAI(**connection, timeout=settings.timeout, max_retries=settings.retries)
        self._name = name or self._loop.run(self._only_model())

    def describe(self, method: str, task: Task) -> dict[str, Any]:
        tools = self._tools.tools
        return {"served_model": self._name, "tools": list(tools), "sandbox": sandbox_name(tools.values())}

    def attempt(
        self, method: str, task: Task, seeds: Sequence[int], confidence: float | None = None, timed: bool = False
    ) -> Iterator[tuple[int, Episode]]:
        """Yield each problem's index and episode. `timed` episodes run one at a time, in order."""
        episodes = map(functools.partial(self._episode, task), task.problems, seeds)
        if timed:
            return enumerate(map(self._loop.run, episodes))
        return self._loop.stream(functools.partial(run_bounded, episodes, self._options.endpoint.concurrency))

    def close(self) -> None:
        self._loop.run(self._client.close())

    def add(self, request: Request, tools: Collection[str], keep: bool, after: EndpointTurn | None) -> EndpointTurn:
        return EndpointTurn(request, tools, after)

    async def generate(self, sequence: EndpointTurn, on_step: object = None) -> None:
        """Ask for replies until the turn waits for a tool or ends."""
        try:
            while sequence.mode is Mode.TEXT:
                await self._ask(sequence)
        except openai.OpenAIError as error:
            raise self._outage(error) from None

    def drop(self, sequence: EndpointTurn) -> None:
        """The endpoint keeps no state of ours, so there is nothing to free."""

    def _episode(self, task: Task, problem: Problem, seed: int) -> Coroutine[Any, Any, Episode]:
        def first_request(question: Any, schemas: Any) -> Request:
            question = with_instruction(question, task.instruction)
            system = problem.system_prompt(self._options.system_prompt)
            messages = [{"role": "system", "content": system}] if system else []
            messages += [{"role": "user", "content": question}] if isinstance(question, str) else question
            text = messages[-1]["content"] if messages else ""
            tools = tuple(read_schemas(schemas or ()))
            prompt = Prompt([], text, format="chat", tools=tools, messages=tuple(read_messages(messages)))
            return Request(prompt, self._options.rules, seed=seed)

        return solve(self, self._tools, self._environments, task, problem, first_request)

    async def _ask(self, turn: EndpointTurn, with_budget: bool = True) -> None:
        first = next(Episode(turn.segments).of_type(Prompt))
        body = self._sampling() | {"seed": turn.rng.getrandbits(31), "tools": [*first.tools] or None}
        body |= {"max_completion_tokens": turn.room} | self._options.endpoint.body
        body = {key: value for key, value in body.items() if value is not None}
        if not with_budget:
            body = {key: value for key, value in body.items() if key not in ("max_completion_tokens", "max_tokens")}
        messages: Any = turn.messages
        try:
            completion = await self._client.chat.completions.create(
                model=self._name, messages=messages, extra_body=body
            )
        except openai.BadRequestError as error:
            if error.code in _FILTERED:
                return turn.finish("stop")
            if not _OVERFLOW.search(str(error)):
                raise
            # vLLM also refuses a prompt that fits, if the budget does not fit beside it.
            return await self._ask(turn, with_budget=False) if with_budget else turn.finish("context")
        except ValueError:
            raise self._outage("its reply is not JSON") from None
        try:
            reply: Record = completion.to_dict(mode="json", exclude_none=True, warnings=False)
            choice = reply["choices"][0]
            if choice.get("finish_reason") in _BROKEN:
                raise self._outage(f"a reply ended with {choice['finish_reason']!r}")
            turn.append_reply(choice["message"], choice.get("finish_reason"), reply.get("usage", {}))
        except (AttributeError, LookupError, TypeError):
            raise self._outage("its reply is not a chat completion") from None

    def _sampling(self) -> Record:
        """Settings beyond the temperature are sent only if they were changed, since not every endpoint has them."""
        names = {"top_p", "top_k", "repetition_penalty", "chat_template_kwargs"}
        changed = self._options.model_dump(include=names, exclude_defaults=True)
        return {"temperature": self._options.temperature} | changed

    async def _only_model(self) -> str:
        try:
            names = [model.id for model in (await self._client.models.list()).data]
        except openai.OpenAIError as error:
            raise self._outage(error) from None
        except (AttributeError, TypeError, ValueError):
            names = []
        if len(names) != 1:
            raise InputError(f"{self._url} lists {len(names)} models; name one, as in --model {self._url}#NAME")
        return names[0]

    def _outage(self, cause: Exception | str) -> RunStopped:
        reason = " ".join(without_key(str(cause), self._options.endpoint.key_env).split())[:300]
        advice = "Nothing was counted as wrong, and with --out the same command resumes"
        if isinstance(cause, openai.AuthenticationError):
            advice = "Name the variable that holds its key in --endpoint.key-env"
        elif isinstance(cause, openai.BadRequestError):
            advice = "--endpoint.body can change or remove a field of the request"
        return RunStopped(f"the endpoint {self._url} failed: {reason.rstrip('.')}. {advice}")
