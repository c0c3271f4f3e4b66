"""Each team member's turn is an ordinary request, so that teams share the engine's batch."""

from dataclasses import replace
from typing import Any

from hybridlink import markup
from hybridlink.episode import Episode, Prompt, Segment
from hybridlink.model.backbone import cache_obstacle
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.kv_store import KVSlice
from rollout.engine.pages import common_length
from rollout.engine.sequence import LatentTurn, Request, Rewrite, Sequence
from rollout.envs.base import ToolEnvironment
from rollout.episode import make_request, run_turn
from rollout.options import Generation
from rollout.teams.roster import NO_CUTS_ON_VLLM, Member, load_roster
from rollout.teams.steps import Step, after_closed_turn, choose_step


class Team:
    def __init__(self, engine: AsyncEngine, tools: ToolEnvironment, options: Generation) -> None:
        self._tools = tools
        self._engine, self._options, self._roster = engine, options, load_roster(options.team)
        self._model = model = engine.model
        self._linked = bool(model.agent_config and not model.agent_config.text_only) and options.hand_on != "text"
        options.refuse_cuts(_obstacle_to_cuts(engine))
        silent = options.hand_on != "text" and not all(member.writes for member in self._roster.members[:-1])
        paper_link = self._linked and not model.lookahead  # The lookahead link needs a token to begin each step.
        self._step = choose_step(model, options, paper_link) if silent else Step("none", model.think)
        self._latent_turn = LatentTurn(options.latent_steps, self._step.function)
        self._opens_span = self._step.function == model.think  # The link knows only states after `<latent>`.
        self._shares = self._step.closes_turn if options.share_prompts is None else options.share_prompts

    def record(self) -> dict[str, Any]:
        """Return what an evaluation keeps of the team: its roster, and what was decided at start-up."""
        decided = {"step_rule": "soft"} if self._step.closes_turn else {}
        return self._roster.model_dump(mode="json") | decided | ({"share_prompts": True} if self._shares else {})

    async def solve(self, question: str, instruction: str, seed: int, rewrite: Rewrite | None = None) -> Episode:
        """The episode holds every member's turn, in order."""
        *helpers, writer = self._roster.members
        stages = [helpers] if self._options.independent else [[member] for member in helpers]
        segments: list[Segment] = []
        notes: list[str] = []
        thinkers: list[Sequence] = []  # These are the silent turns of the last stage that had any.
        sequences: list[Sequence] = []
        try:
            for stage in [*stages, [writer]]:
                requests = []
                for member in stage:
                    latent_only = member is not writer and not member.writes and self._options.hand_on != "text"
                    inherits = bool(thinkers) and (latent_only or member is writer)
                    before = thinkers[-1].request.prompt if inherits else None
                    values = {"question": question, "instruction": instruction, "notes": self._notes(notes, inherits)}
                    request = replace(self._request(member, values, seed, latent_only, before), rewrite=rewrite)
                    requests.append(self._inherit(request, thinkers) if inherits else request)
                sequences = [self._submit(request, requests, thinkers) for request in requests]
                thinkers = [sequence for sequence in sequences if sequence.request.latent_turn] or thinkers
                for sequence in sequences:  # All are in the batch already, so they are generated together.
                    turn = (await run_turn(self._engine, self._tools, sequence)).last_turn()
                    segments += turn.segments
                    if not sequence.request.latent_turn:
                        notes.append(f"{turn.agent}: {_reply(turn)}")
                    elif sequence.end != "handed_on":  # The context is full.
                        return Episode(segments, sequence.end)
            return Episode(segments, sequences[0].end)
        finally:
            for sequence in [*sequences, *thinkers]:
                self._engine.drop(sequence)

    def _words(self, member: Member, values: dict[str, str], remembers: bool) -> str:
        """The last member keeps its prompt where the question is in its memory too: it has to answer that."""
        if not self._shares or (remembers and member is self._roster.members[-1]):
            return member.words(**values)
        return member.words_after("" if remembers else values["question"], **values)

    def _request(
        self, member: Member, values: dict[str, str], seed: int, latent_only: bool, before: Prompt | None
    ) -> Request:
        """`before` opened the last silent turn in the memory that the member inherits."""
        options, renderer = self._options, self._model.renderer
        answers = member is self._roster.members[-1]
        system = options.system_prompt
        if system is None and answers and self._tools.tools and not self._model.agent_config:
            described = [(tool.name, tool.description) for tool in self._tools.tools.values()]
            system = markup.default_system_prompt(described, latent=False)
        changes = {"budget": options.latent_steps + 1, "loop_window": 0} if latent_only else {}
        rules = options.rules.model_copy(
            update={"text_only": options.text_only or not (answers and self._linked), **changes}
        )
        seed += self._roster.members.index(member) << 48
        remembers = before is not None and options.hand_on == "all"
        words = self._words(member, values, remembers)
        request = make_request(self._model, words, rules, options.sampling, seed, system)
        follows_up = self._shares and remembers and system == options.system_prompt
        prompt = renderer.follow_up(words, last_id=-1) if follows_up else request.prompt
        if before and (follows_up or self._step.closes_turn) and options.hand_on != "latents":
            prompt = after_closed_turn(prompt, before, renderer, follows_up)
        prompt, opens_span = replace(prompt, agent=member.name), latent_only and self._opens_span
        if (options.think or opens_span) and not prompt.opens_think:
            prompt = replace(prompt, ids=prompt.ids + renderer.encode(markup.THINK), opens_think=True)
        if opens_span:
            prompt = replace(prompt, ids=[*prompt.ids, renderer.latent])
        return replace(
            request, prompt=prompt, latent_turn=self._latent_turn if latent_only else None, uses_tools=answers
        )

    def _notes(self, written: list[str], inherits: bool) -> str:
        parts = [self._roster.latent_notes] if inherits else []
        if written:
            parts += [self._roster.text_notes, "\n\n".join(written)[: self._options.notes_chars]]
        return "\n\n".join(parts)

    def _inherit(self, request: Request, thinkers: list[Sequence]) -> Request:
        if self._options.cuts:
            return replace(request, past=KVSlice.join([thinker.kv_slice for thinker in thinkers if thinker.kv_slice]))
        return replace(request, history=tuple(thinkers[0].episode().segments))

    def _submit(self, request: Request, stage: list[Request], thinkers: list[Sequence]) -> Sequence:
        if not self._options.cuts:  # The sequence itself goes to the next member.
            after = thinkers[0] if request.history else None
            return self._engine.add(request, self._tools.tools, bool(request.latent_turn), after)
        if request.latent_turn:
            prompts = [other.prompt.ids for other in stage if other.latent_turn]
            start = request.past.length if request.past else 0
            if self._options.hand_on == "latents":
                start += len(request.prompt.ids)
            elif request.prompt.ids is not prompts[0]:  # The start that their prompts share is handed on once.
                start += min(common_length(prompts[0], other) for other in prompts)
            request = replace(request, latent_turn=replace(request.latent_turn, slice_from=start))
        return self._engine.add(request, self._tools.tools)


def _obstacle_to_cuts(engine: AsyncEngine) -> str | None:
    if engine.core.backend:
        return NO_CUTS_ON_VLLM
    if obstacle := cache_obstacle(engine.model.config):
        return obstacle
    config = engine.model.config.get_text_config()
    layers = getattr(config, "layer_types", None)
    if "sliding_attention" in layers if layers else getattr(config, "sliding_window", None):
        return "this model's attention has a sliding window, which needs an unbroken one"
    return None if engine.model.packs else "this model is outside transformers' attention interface"


def _reply(turn: Episode) -> str:
    """Return the text that a member hands on, without its think block if it got past that."""
    return (turn.output.rpartition(markup.END_THINK)[2].strip() or turn.output).strip()
