"""These tables define the named benchmarks and suites."""

from collections.abc import Callable
from dataclasses import dataclass

from eval.tasks import adapters
from hybridlink.data.io.rows import Row
from hybridlink.data.problems import Problem, parse_problem
from rewards.scorers.judged import Rubric


@dataclass(frozen=True)
class Benchmark:
    scorer: str  # With a rubric, this is only the fallback for when there is no judge.
    hub_id: str | None = None
    config: str | None = None
    split: str = "test"
    adapter: Callable[[Row, int], Problem | None] = parse_problem
    rubric: Rubric | None = None
    requires: tuple[str, ...] = ()  # The benchmark's tests import these modules.


BENCHMARKS = {
    "gsm8k": Benchmark("math", "openai/gsm8k", "main"),
    "svamp": Benchmark("math", "ChilleD/SVAMP", split="train+test"),  # That copy splits the 1,000 problems.
    "math500": Benchmark("math", "HuggingFaceH4/MATH-500"),
    "aime2024": Benchmark("math", "HuggingFaceH4/aime_2024", split="train"),
    "aime2025": Benchmark("math", "yentinglin/aime_2025", split="train"),
    "aime2026": Benchmark("math", "MathArena/aime_2026", split="train"),
    "arc_easy": Benchmark("choice", "allenai/ai2_arc", "ARC-Easy", adapter=adapters.arc),
    "arc_challenge": Benchmark("choice", "allenai/ai2_arc", "ARC-Challenge", adapter=adapters.arc),
    "gpqa": Benchmark("choice", "Idavidrein/gpqa", "gpqa_diamond", "train", adapters.gpqa),
    "medqa": Benchmark("choice", "GBaker/MedQA-USMLE-4-options", adapter=adapters.medqa),
    "hotpotqa": Benchmark("qa", "hotpotqa/hotpot_qa", "distractor", "validation"),
    "2wikimultihopqa": Benchmark("qa", "framolfese/2WikiMultihopQA", split="validation"),
    "musique": Benchmark("qa", "dgslibisey/MuSiQue", split="validation"),
    "bamboogle": Benchmark("qa", "chiayewken/bamboogle"),
    "gaia": Benchmark("exact", "gaia-benchmark/GAIA", "2023_all", "validation", adapters.gaia),
    "prosqa": Benchmark("exact", adapter=adapters.prosqa),
    "hle": Benchmark("exact", "cais/hle", adapter=adapters.hle, rubric="answer"),
    "webwalkerqa": Benchmark("qa", "callanwu/WebWalkerQA", split="main", rubric="answer"),
    "seal0": Benchmark("qa", "vtllms/sealqa", "seal_0", rubric="answer"),
    "seal_hard": Benchmark("qa", "vtllms/sealqa", "seal_hard", rubric="answer"),
    "deepsearchqa": Benchmark("qa", "google/deepsearchqa", "deepsearchqa", "eval", adapters.deepsearchqa, "set"),
    "humaneval": Benchmark("code", "openai/openai_humaneval", adapter=adapters.humaneval),
    "humanevalplus": Benchmark("code", "evalplus/humanevalplus", adapter=adapters.humaneval, requires=("numpy",)),
    "mbppplus": Benchmark("code", "evalplus/mbppplus", adapter=adapters.mbpp, requires=("numpy",)),
}

# These tasks score the user's own file.
SCORER_TASKS = {
    "math": Benchmark("math", adapter=adapters.math),
    "choice": Benchmark("choice", adapter=adapters.choice),
    "qa": Benchmark("qa"),
    "exact": Benchmark("exact"),
    "judged": Benchmark("qa", rubric="answer"),
}

SUITES = {
    "paper": "aime2025 aime2026 math500 gpqa medqa musique gaia webwalkerqa hle seal0 seal_hard deepsearchqa",
    "latentmas": "gsm8k aime2024 aime2025 gpqa arc_easy arc_challenge mbppplus humanevalplus medqa",
    "multihop": "hotpotqa 2wikimultihopqa musique bamboogle",
    "sealqa": "seal0 seal_hard",
}
