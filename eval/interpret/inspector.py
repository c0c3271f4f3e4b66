"""The inspector reads out every latent step of an episode, for the terminal and for a page."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from hybridlink.episode import Episode, Observation, Prompt, Thought
from hybridlink.model.reading import Reading, ThoughtReader
from hybridlink.model.renderer import Renderer


@dataclass(frozen=True)
class Step:
    text: str
    reading: Reading
    nearest: list[tuple[str, float]]

    @property
    def readability(self) -> float:
        return self.nearest[0][1]

    @property
    def unreadable(self) -> bool:
        return self.reading.unreadable


@dataclass(frozen=True)
class Part:
    kind: str  # The kinds are text, result, thought and agent, which starts a team member's or a user's turn.
    text: str
    steps: list[Step]
    exit: str = ""
    merged: bool = False  # The steps of a merged thought are exact, so they have no figures.

    @property
    def readability(self) -> float:
        return fmean(step.readability for step in self.steps)


@dataclass(frozen=True)
class View:
    question: str
    episode: Episode
    parts: list[Part]
    verdict: str  # This says right or wrong, where the answer is known.

    @property
    def flags(self) -> list[str]:
        found = {
            "loop": self.episode.end == "loop",
            "capped span": any(part.exit in ("max_steps", "cut") for part in self.parts),
            "unreadable step": any(step.unreadable for part in self.parts for step in part.steps),
        }
        return [name for name, present in found.items() if present]

    @property
    def searchable(self) -> str:
        return " ".join([self.question, "".join(part.text for part in self.parts), self.verdict, *self.flags]).lower()


def view(question: str, episode: Episode, verdict: str, reader: ThoughtReader, renderer: Renderer) -> View:
    parts = []
    for segment in episode.segments if episode.agent else episode.segments[1:]:
        if isinstance(segment, Prompt):
            parts.append(Part("agent", f"--- {segment.agent}" if segment.agent else f"User: {segment.text}", []))
        elif isinstance(segment, Thought):
            steps = [_step(reading, renderer) for reading in reader.read_thought(segment)]
            text = renderer.decode([token for step in steps for token in step.reading.ids])
            parts.append(Part("thought", text, steps, segment.exit, segment.merged))
        else:
            parts.append(Part("result" if isinstance(segment, Observation) else "text", segment.text, []))
    return View(question, episode, parts, verdict)


def _step(reading: Reading, renderer: Renderer) -> Step:
    nearest = [(renderer.decode([token]), cosine) for token, cosine in reading.nearest]
    return Step(renderer.decode(reading.ids), reading, nearest)


def lines(shown: View) -> Iterator[str]:
    episode = shown.episode
    yield f"Question: {shown.question}"
    for part in shown.parts:
        if part.kind != "thought":
            yield part.text
        elif part.merged:
            yield f"  merged, exactly: {' '.join(repr(step.text) for step in part.steps)}"
        elif part.steps:
            yield f"  {'step':<6}{'reading':<28}{'confidence':<12}{'unexplained':<13}{'readability':<13}nearest tokens"
        for number, step in enumerate([] if part.merged else part.steps, 1):
            confidence = "-" if step.reading.confidence is None else f"{step.reading.confidence:.2f}"
            figures = f"{confidence:<12}{step.reading.unexplained:<13.0%}{step.readability:<13.2f}"
            nearest = " ".join(repr(text) for text, _ in step.nearest)
            yield f"  {str(number) + '?' * step.unreadable:<6}{step.text!r:<27} {figures}{nearest}"
        if part.kind == "thought":
            yield f"  exit: {part.exit}"
    costs = f"{episode.forward_passes} forward passes, {episode.kv_positions} KV positions"
    notes = [shown.verdict, costs, f"end: {episode.end}", *shown.flags]
    yield f"[{'; '.join(filter(None, notes))}]"
