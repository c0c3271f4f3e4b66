"""A roster says who is on a team, and the options say how it works."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from hybridlink.config.loader import Settings, load_config
from hybridlink.errors import InputError, suggest

BUILT_IN = ("sequential", "hierarchical")
NO_CUTS_ON_VLLM = "vLLM computes its cache anew from a whole prompt, which would give other text. Use the hf back end"
_PLACEHOLDER = re.compile(r"\{(question|instruction|notes)\}")


class TeamOptions(Settings):
    team: str | None = None
    """A LatentMAS team: `sequential`, `hierarchical` or a YAML file."""
    latent_steps: int = Field(default=10, ge=0, le=80)
    """Latent steps of each team member that thinks latently."""
    step_rule: Literal["auto", "original", "soft"] = "auto"
    """A team's latent step. `original`: LatentMAS's, or a checkpoint's trained link. `soft`: soft tokens at temperature
    0.3, with each silent turn closed. `auto`: `original`, unless a start-up check shows that it derails the model."""
    share_prompts: bool | None = None
    """Compute the system prompt and the question once for a team's members. Default: on with the `soft` step."""
    latent_space_realign: bool = False
    """Map a team's hidden states to the embeddings' space by ridge regression."""
    soft_tokens: bool = False
    """A team's latent step is the expected embedding of the next token."""
    hand_on: Literal["all", "last", "latents", "text"] = "all"
    """What the next member gets: `all` of the KV cache, the `last` member's part, the `latents` alone, or `text`."""
    independent: bool = False
    """The members before the last work side by side, unaware of each other."""
    think: bool = False
    """Each member's prompt ends by opening a think block."""
    notes_chars: NonNegativeInt | None = None
    """Characters of the text that members hand on; the rest is cut."""

    @model_validator(mode="after")
    def _one_step(self) -> Self:
        if self.step_rule == "soft" and (self.soft_tokens or self.latent_space_realign):
            other = "--soft-tokens" if self.soft_tokens else "--latent-space-realign"
            raise ValueError(f"{other} and --step-rule soft are two latent steps; choose one")
        return self

    @property
    def cuts(self) -> bool:
        """Tell whether the KV cache that is handed on is anything but one whole sequence."""
        return self.hand_on != "text" and (self.hand_on != "all" or self.independent)

    def refuse_cuts(self, obstacle: str | None) -> None:
        if self.cuts and obstacle:
            asked = "--independent" if self.independent else f"--hand-on {self.hand_on}"
            raise InputError(f"{asked} hands on parts of the attention cache, but {obstacle}")


class Member(Settings):
    name: str = Field(min_length=1)
    prompt: str
    writes: bool = False  # The member hands on text, also in a latent team.

    @model_validator(mode="after")
    def _sees_the_question(self) -> Self:
        if "{question}" not in self.prompt:
            raise ValueError("the prompt lacks {question}")
        return self

    def words(self, **values: str) -> str:
        """Fill in the prompt in one pass, so that a placeholder within a question stays as it is."""
        return _PLACEHOLDER.sub(lambda match: values[match[1]], self.prompt).strip()

    def words_after(self, opening: str, **values: str) -> str:
        """Fill in the prompt with `opening` in front of it and no question inside, so that all members begin alike."""
        rest = self.model_copy(update={"prompt": re.sub(r"\{question\}\s*", "", self.prompt)}).words(**values)
        return f"{opening}\n\n{rest}".strip()


class Roster(Settings):
    members: tuple[Member, ...] = Field(min_length=2)  # The last member answers.
    latent_notes: str = "Your team has thought about this problem. Use their thoughts if they help."
    text_notes: str = "Your team has written these notes. Use them if they help."

    @model_validator(mode="after")
    def _told_apart(self) -> Self:
        names = [member.name for member in self.members]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two members are called {twice[0]!r}")
        return self


def load_roster(team: str | None) -> Roster:
    team = team or BUILT_IN[0]
    path = Path(__file__).with_name(f"{team}.yaml") if team in BUILT_IN else Path(team)
    if not path.exists():
        raise InputError(f"--team: {team!r} is neither a file nor a built-in team; {suggest(team, BUILT_IN)}")
    return load_config(Roster, path)
