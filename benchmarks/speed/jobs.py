"""Every side is given this work. It is scripted, so that it does not depend on what a model happens to say."""

import random
import time
from dataclasses import dataclass

from hybridlink.model.renderer import Renderer
from tools.base import ToolResult

_WORDS = "the a river town was built in near of people old new year first large small and with its north south".split()  # noqa: SIM905
_SYSTEM_TOKENS, _RESULT_TOKENS = 300, 150


@dataclass(frozen=True)
class TextJob:
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Round:
    """A round has text that ends in `<latent>`, some latent steps, and text that ends in a call or ends the turn."""

    before: list[int]
    steps: int
    after: list[int]


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    samples: list[list[Round]]


@dataclass
class SlowTool:
    text: str
    latency: float
    name: str = "python"
    description: str = "waits, and gives a fixed result"

    def __call__(self, argument: str) -> ToolResult:
        time.sleep(self.latency)
        return ToolResult(self.text)


def words(renderer: Renderer, rng: random.Random, count: int) -> list[int]:
    return renderer.encode("".join(f" {word}" for word in rng.choices(_WORDS, k=count)))[:count]


def text_jobs(renderer: Renderer, rows: int, prompt: tuple[int, int], new: tuple[int, int]) -> list[TextJob]:
    """Lengths are drawn evenly from the two ranges."""
    rng = random.Random(0)
    return [TextJob(words(renderer, rng, rng.randint(*prompt)), rng.randint(*new)) for _ in range(rows)]


def rl_groups(renderer: Renderer, prompts: int, samples: int) -> list[Group]:
    """Each sample thinks and calls a tool twice, then thinks and answers. Stretches take 4 to 16 passes, plus tags."""
    rng = random.Random(0)
    system = renderer.decode(words(renderer, rng, _SYSTEM_TOKENS))

    def round_(tag: str) -> Round:
        before = [renderer.think, *words(renderer, rng, rng.randint(2, 6)), renderer.latent]
        after = [renderer.end_think, *renderer.encode(f"<{tag}>"), *words(renderer, rng, rng.randint(4, 16))]
        after += [*renderer.encode(f"</{tag}>"), *[renderer.end_of_turn] * (tag == "answer")]
        return Round(before, rng.randint(4, 16), after)

    return [
        Group(
            renderer.prompt(renderer.decode(words(renderer, rng, 24)), system).ids,
            [[round_(tag) for tag in ("python", "python", "answer")] for _ in range(samples)],
        )
        for _ in range(prompts)
    ]


def slow_tool(renderer: Renderer, latency: float) -> SlowTool:
    tags = len(renderer.observation("", "python").ids)
    return SlowTool(renderer.decode(words(renderer, random.Random(1), _RESULT_TOKENS - tags)), latency)
