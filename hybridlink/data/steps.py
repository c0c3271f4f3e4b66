"""An outline cuts a trajectory into reasoning steps, and joins them again with some of them latent."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hybridlink.config.generation import Span
from hybridlink.data.trajectories import Round, Trajectory, Turn
from hybridlink.markup import END_LATENT, LATENT

_THOUGHT = re.compile(r"(?<=<think>)(?!</?think>|<answer>)(.+?)(?=</?think>|<answer>|\Z)", re.DOTALL)
_ANCHOR = "</?latent>"
# A step ends after a line or a sentence, but not after an initial, a title or a list's number.
_STEP_END = re.compile(
    rf"{_ANCHOR}|(?<=\n)(?=[^\n])|(?<=[。！？])"
    r"|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DM][rs]\.)(?<!Mrs\.)(?<!^\d\.)(?= +[^ a-z])",
    re.MULTILINE,
)
_DECISION = re.compile(
    r"\\boxed|\b(?:wait|instead|however|alternatively|actually|mistake|decide|let me|I (?:should|will)|I['’]ll)\b",
    re.IGNORECASE,
)


@dataclass(eq=False)
class Piece:
    """A piece is a step of a think block, or the text around the steps."""

    text: str
    is_step: bool = False
    decides: bool = False
    entropy: float = 0.0  # This is the mean over the piece's tokens, in nats.
    latent: bool = False


class Outline:
    """An outline holds a trajectory's pieces, with any spans that it had undone."""

    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory = trajectory
        # The pieces are indexed by turn and round.
        self.pieces = [[list(_cut(step)) for step in turn.rounds] for turn in trajectory.turns]
        self.steps = [piece for turn in self.pieces for pieces in turn for piece in pieces if piece.is_step]

    def rounds(self) -> Iterator[tuple[Turn, int, list[Piece]]]:
        for turn, rounds in zip(self.trajectory.turns, self.pieces, strict=True):
            yield from ((turn, number, pieces) for number, pieces in enumerate(rounds))

    def fit(self, bounds: Span, count_tokens: Callable[[str], int]) -> None:
        """Return steps to text until each run of latent ones is a span that could be generated."""
        for _, _, pieces in self.rounds():
            run: list[Piece] = []
            for piece in [*pieces, Piece("")]:
                if piece.latent and 0 < bounds.max_steps < count_tokens(_joined([*run, piece])):
                    piece.latent = False
                if piece.latent:
                    run.append(piece)
                    continue
                if count_tokens(_joined(run)) < bounds.min_steps:
                    for short in run:
                        short.latent = False
                run = []

    def marked(self) -> Trajectory:
        turns = []
        for turn, rounds in zip(self.trajectory.turns, self.pieces, strict=True):
            pairs = zip(turn.rounds, rounds, strict=True)
            rewritten = [step.model_copy(update={"assistant": _with_spans(pieces)}) for step, pieces in pairs]
            turns.append(turn.model_copy(update={"rounds": rewritten}))
        return self.trajectory.model_copy(update={"turns": turns})


def _cut(step: Round) -> Iterator[Piece]:
    for index, text in enumerate(_THOUGHT.split(step.before_call)):
        if index % 2 == 0:
            yield Piece(re.sub(_ANCHOR, "", text))
            continue
        parts: list[str] = []
        for part in filter(None, _STEP_END.split(text)):
            if parts and not re.search(r"\w", part):  # Space and punctuation go with the step before them.
                parts[-1] += part
            else:
                parts.append(part)
        # A block's last step is the one that leads to the call or the answer.
        for number, part in enumerate(parts, 1):
            yield Piece(part, bool(part.strip()), decides=number == len(parts) or bool(_DECISION.search(part)))
    yield Piece(step.assistant[len(step.before_call) :])


def _joined(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _with_spans(pieces: list[Piece]) -> str:
    runs = ((latent, _joined(list(run))) for latent, run in itertools.groupby(pieces, lambda piece: piece.latent))
    return "".join(f"{LATENT}{text}{END_LATENT}" if latent else text for latent, text in runs)
