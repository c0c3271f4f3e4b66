"""`compress` samples, trains, chooses a confidence, measures and reports. Each of these stages resumes by itself."""

import gc
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from eval.reports.pages import check_page
from eval.reports.report import write_report
from eval.runner.api import require_scored
from eval.runner.evaluation import Candidate, Evaluation
from eval.runner.folder import EPISODES, PAGE, PROGRESS, SUMMARY, Run, open_folder
from eval.runner.reward_functions import RewardFunctions
from eval.tasks.task import Task, check_environments
from hybridlink.config.loader import merge, validate
from hybridlink.data.problems import Problem
from hybridlink.episode import Episode
from hybridlink.errors import InputError, check_format_version
from hybridlink.model.backbone import cache_obstacle
from hybridlink.model.checkpoint import load_description, load_renderer, locate, read_agent_config, write_agent_config
from hybridlink.model.devices import training_dtype
from hybridlink.training.api import train_sft
from hybridlink.training.sft.config import SFTConfig
from hybridlink.utils.console import log
from hybridlink.utils.digests import checkpoint_digest, weights_digest
from hybridlink.utils.files import locked, new_folder, read_json, write_json, write_jsonl
from hybridlink.utils.outputs import check_folder, remove_own
from hybridlink.utils.results import Record
from hybridlink_compress.options import CompressOptions
from hybridlink_compress.prompts import Prompts
from hybridlink_compress.sampling import sample
from hybridlink_compress.trajectories import training_sample
from hybridlink_compress.verdict import against_baseline, reasoning_line, verdict
from rollout.backends.load import fit_backend
from rollout.backends.vllm.host import require_vllm
from rollout.loading import agent_tools
from tools.environments.environments import open_environments
from tools.settings import ToolSettings

FORMAT_VERSION = 1
MARKER, TRAJECTORIES = "compress.json", "trajectories.jsonl"
_OWN = ("final", "sft", "eval", "held-out", TRAJECTORIES, "report.html")
_FIXED_SFT = {"model", "data", "output", "link", "system_prompt", "text_only", "chat_template_kwargs"}
_DEFAULT_SFT = {
    "link": "lookahead",
    "lora": {"rank": 128, "alpha": 128},
    "micro_batch_tokens": 4096,
    "keep_last": 1,
    "stages": {"format_activation": {"epochs": 0}},
}


class Compression:
    """The constructor refuses whatever can be refused, so that no fault shows only after hours of sampling."""

    def __init__(
        self, model: str, prompts: Prompts, out: Path, options: CompressOptions, sft: dict[str, Any], overwrite: bool
    ) -> None:
        self._model, self._out, self._overwrite = model, out, overwrite
        check_folder(out, _OWN, MARKER, True, "the output of `compress`")
        check_page(out / "report.html", overwrite)
        if (out / MARKER).exists():
            check_format_version(read_json(out / MARKER).get("format_version"), FORMAT_VERSION, out / MARKER)
        if any(Path(model).resolve().is_relative_to((out / name).resolve()) for name in _OWN):
            raise InputError(f"--out {out} would replace the model {model}; choose another folder")
        if fixed := sorted(sft.keys() & _FIXED_SFT):
            raise InputError(f"sft: `compress` sets {fixed[0]} itself")
        own = {"model": model, "data": str(out / TRAJECTORIES), "output": out / "sft", "seed": abs(options.seed)}
        shared = {*ToolSettings.model_fields, "chat_template_kwargs"}
        own |= options.model_dump(mode="json", include=shared, exclude_defaults=True)
        self._sft = merge(_DEFAULT_SFT | own, sft)
        training = validate(SFTConfig, self._sft, "sft")
        self._cpu_bf16 = training.cpu_bf16
        if "hybridlink_activation" not in training.schedule():
            raise InputError("sft: the stage hybridlink_activation trains the drafts, so it needs epochs above 0")

        if obstacle := cache_obstacle(load_description(locate(model, weights=False))[0]):
            raise InputError(f"model {model} cannot be compressed, since its drafts could not be verified: {obstacle}")
        self._options = options = fit_backend(options, [model])
        if options.backend != "hf":
            require_vllm(options.backend, "--backend")
        agent_config = read_agent_config(locate(model, weights=False))
        if agent_config and not (agent_config.format == "chat" and agent_config.text_only):
            raise InputError(f"model {model} is no plain chat model; train it further with `sft --link lookahead`")
        self._splits = prompts.split(options, agent_config.system_prompt if agent_config else None)
        self._environments, self._rewarded = open_environments(options), bool(options.reward_functions)
        if self._environments:
            check_environments(self._environments, self._splits, scored=False)
            self._rewarded |= all(own.gives_reward for own in self._environments.descriptions.values())
        agent_tools(options, agent_config, self._environments)
        for task in self._splits.validation, self._splits.test:  # A separate test may have other columns.
            RewardFunctions(options.reward_functions, [task], self._environments)

    def run(self) -> tuple[list[Record], Record]:
        """Return the results of the test, and the verdict."""
        out = self._out
        with locked(out, "compressing"):
            write_json(out / MARKER, {"format_version": FORMAT_VERSION})
            log.info(
                "%d prompts for training, %d for validation and %d for the test.",
                *(len(task.problems) for task in self._splits),
            )
            reasoning = self._sample()
            trained, drafter = self._train(has_spans=reasoning > 0)
            merges = trained != drafter
            confidence, level = self._choose_confidence(trained) if merges else (None, False)
            self._save_final(trained, confidence)

            candidates = [Candidate(self._model, method) for method in ("baseline", "no_thought", "concise", "ngram")]
            candidates.append(Candidate(str(drafter), "verified"))
            candidates += [
                Candidate(str(out / "final"), "hybrid", value) for value in self._options.confidences if merges
            ]
            test = self._scored(self._splits.test)
            results = against_baseline(self._evaluate(candidates, test, out / "eval", timed=True))
            found = verdict(results, reasoning, confidence, level, agreement=test is not self._splits.test)
            write_json(
                out / "eval" / SUMMARY, read_json(out / "eval" / SUMMARY) | {"results": results, "verdict": found}
            )
            write_report([out], out / "report.html")
        return results, found

    def _sample(self) -> float:
        """Write the trajectories, and return the share of their tokens that is reasoning."""
        folder, task, path = locate(self._model), self._splits.train, self._out / TRAJECTORIES
        renderer, _ = load_renderer(folder)
        options = self._options.for_sampling()
        if self._cpu_bf16 and not options.dtype and training_dtype(cpu_bf16=True) == torch.bfloat16:
            options = options.model_copy(update={"dtype": "bfloat16"})

        def keep(_: Problem, episode: Episode) -> Record:
            return training_sample(episode, renderer, task.scorer, options.may_think)

        samples = sample(folder, task, options, keep, path, self._environments)
        counts = Counter(record.get("flaw", "kept") for record in samples)
        report = f"{len(samples)} replies: " + ", ".join(f"{count} {what}" for what, count in counts.most_common())
        if 2 * counts["kept"] < len(samples):
            advice = "raise --budget" if counts.most_common(1)[0][0] == "cut off" else "check the tools and environment"
            raise InputError(f"most replies cannot be trained on; {advice}. {report}")
        kept = [record for record in samples if "row" in record]
        write_jsonl(path, (record["row"] for record in kept))
        reasoning = min(1.0, sum(record["reasoning"] for record in kept) / sum(record["tokens"] for record in kept))
        log.info("%s\n%s.", reasoning_line(reasoning), report)
        return reasoning

    def _train(self, has_spans: bool) -> tuple[Path, Path]:
        """Return the last checkpoint, and the one that drafts for the unchanged backbone."""
        settings = self._sft if has_spans else merge(self._sft, {"stages": {"self_conditioned": {"epochs": 0}}})
        if self._overwrite:
            measurements = (f"eval/{name}" for name in (SUMMARY, PAGE, EPISODES, PROGRESS))
            remove_own(self._out, ["final", "held-out", "report.html", *measurements])
        run = train_sft(**settings, overwrite=self._overwrite)
        gc.collect()
        torch.cuda.empty_cache()
        drafter = run.path / "stages" / "hybridlink_activation"
        return run.final, drafter if drafter.exists() else run.final

    def _choose_confidence(self, trained: Path) -> tuple[float, bool]:
        """Return the lowest confidence that loses nothing on validation and True, or else the highest and False."""
        task, folder = self._scored(self._splits.validation), self._out / "held-out" / "validation"
        candidates = [Candidate(str(trained), "hybrid", value) for value in self._options.confidences]
        options = self._options.for_measuring()
        with open_folder(folder, options.model_dump(mode="json"), overwrite=False) as opened:
            results = Evaluation([Candidate(self._model, "baseline"), *candidates], [task], options, opened).results()
            with closing(results):
                baseline, _ = next(results)
                for result, _ in results:
                    require_scored([baseline, result], kept=True)
                    message = "Validation: %.1f%% at confidence %g, and %.1f%% for the baseline."
                    log.info(message, 100 * result["accuracy"], result["confidence"], 100 * baseline["accuracy"])
                    if result["accuracy"] >= baseline["accuracy"]:
                        return result["confidence"], True
        return self._options.confidences[-1], False

    def _save_final(self, trained: Path, confidence: float | None) -> None:
        final, agent_config = self._out / "final", read_agent_config(trained)
        assert agent_config is not None
        if confidence is not None:
            agent_config = agent_config.model_copy(update={"confidence": confidence})
        if not final.exists() or weights_digest(final) != weights_digest(trained):
            with new_folder(final) as partial:
                shutil.copytree(trained, partial, dirs_exist_ok=True)
                write_agent_config(agent_config, partial)
        write_agent_config(agent_config, final)

    def _scored(self, task: Task) -> Task:
        """Without answers or a reward, the model's own answers are used. A prompt that gets none is left out."""
        if self._rewarded or all(problem.answers for problem in task.problems):
            return task
        # This placeholder gets the prompts past the check that each can be scored. Only the predictions are used.
        asked = replace(task, problems=[replace(problem, answers=("?",)) for problem in task.problems])
        folder = self._out / "held-out" / f"{task.name}-answers"
        ((_, run),) = self._evaluate([Candidate(self._model, "baseline")], asked, folder, seed=1 << 31)
        answers = [run.episodes[index, 0]["prediction"] for index in range(len(task.problems))]
        problems = [
            replace(problem, answers=(own,)) for problem, own in zip(task.problems, answers, strict=True) if own
        ]
        if not problems:
            raise InputError(
                f"{self._model} answered none of the {task.name} prompts; raise --budget, or change --task"
            )
        return replace(task, problems=problems)

    def _evaluate(
        self, candidates: Sequence[Candidate], task: Task, folder: Path, timed: bool = False, seed: int = 0
    ) -> list[tuple[Record, Run]]:
        options = self._options.for_measuring(timed)
        options = options.model_copy(update={"seed": options.seed + seed})
        with open_folder(folder, options.model_dump(mode="json"), overwrite=False) as opened:
            final = self._out / "final"  # It changes when validation chooses another confidence.
            opened.forget_changed(str(final), checkpoint_digest(final))
            measured = list(Evaluation(candidates, [task], options, opened).results())
        require_scored([result for result, _ in measured], kept=True)
        return measured
