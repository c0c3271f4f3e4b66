"""Each function here is the measurement of one command."""

import ast
import itertools
import math
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import bm25s
import psutil

from hybridlink.data.corpus import read_passages
from rewards.scorers.extraction import prediction
from rewards.scorers.registry import score
from tools.sandbox.cores import usable_cores
from tools.sandbox.python import PythonTool
from tools.search import bm25
from tools.search.tool import Passage
from tools.settings import PythonSettings

_PROGRAMS = ("6 * 7", "import sympy; sympy.factorint(360)")
_WORDS = 100  # A passage has this many words, as in DPR's Wikipedia.


def sandbox(calls: int) -> None:
    """Measure calls a second, forked from a warm interpreter and in a new one."""
    print(f"{calls} calls at once on {len(usable_cores())} cores")
    for code, (start, memory_mb) in itertools.product(_PROGRAMS, {"warm": 2048, "cold": 511}.items()):
        python = PythonTool(PythonSettings(sandbox="bubblewrap", memory_mb=memory_mb))
        python(code)
        began = time.perf_counter()
        with ThreadPoolExecutor(calls) as threads:
            ok = sum(result.status == "ok" for result in threads.map(python, [code] * calls))
        print(f"{code!r}, {start}: {ok} ok, {calls / (time.perf_counter() - began):.1f} calls/s")


def index(corpora: list[Path], passages: int) -> None:
    """Measure the peak RAM of building an index, in batches and with bm25s alone."""
    for name, build in {"in batches": bm25.write_index, "bm25s alone": _plain_index}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            size, seconds = process.submit(_measure, build, corpora, passages).result()
        print(f"{name}: {size / passages:.0f} bytes a passage, {seconds:.0f} CPU seconds")


def math_verify(tests: Path) -> None:
    """Measure agreement with the (gold, pred, expected) cases in the tests of Math-Verify's source distribution."""
    cases = list(_cases(tests))
    differing = [case for case in cases if score(prediction(case[1], "math"), [case[0]], "math") != case[2]]
    print(*differing, f"{len(cases) - len(differing)} of {len(cases)} agree", sep="\n")


def _plain_index(passages: Iterable[Passage], folder: Path) -> None:
    scorer = bm25s.BM25()
    scorer.index(
        bm25._words((f"{passage.title} {passage.text}" for passage in passages), as_ids=True), show_progress=False
    )
    scorer.save(folder)


def _measure(build: Callable[[Iterable[Passage], Path], None], corpora: list[Path], count: int) -> tuple[int, float]:
    before, began = psutil.Process().memory_info().rss, time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        build(itertools.islice(_recut(corpora), count), Path(folder))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, time.process_time() - began


def _recut(corpora: list[Path]) -> Iterator[Passage]:
    """Yield the corpora's text in passages of equal length, over and over."""
    words: list[str] = []
    for corpus in itertools.cycle(corpora):
        for passage in read_passages(corpus):
            words += passage.text.split()
            while len(words) >= _WORDS:
                yield Passage(passage.title, " ".join(words[:_WORDS]))
                del words[:_WORDS]


def _cases(tests: Path) -> Iterator[tuple[str, str, int]]:
    for file in sorted(tests.glob("test_*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "pytest.mark.parametrize":
                names = ast.literal_eval(node.args[0]).replace(" ", "").split(",")
                if names[:2] == ["gold", "pred"] and names[2] in ("expected", "result"):
                    yield from (
                        case[:3] for case in eval(ast.unparse(node.args[1]), {"math": math})
                    )  # Some cases are f-strings.
