"""Timing and reporting. Every figure is a ratio to a baseline measured in the same run."""

import filecmp
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Row:
    job: str
    baseline: str
    ours: str
    result: str
    target: str
    met: bool


def best_seconds(*jobs: Callable[[], Any], rounds: int = 3) -> list[float]:
    """Each job's best time. The jobs take turns, so that a noisy spell hits them alike."""
    best = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for number, job in enumerate(jobs):
            start = time.perf_counter()
            job()
            best[number] = min(best[number], time.perf_counter() - start)
    return best


def duration(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def speedup(job: str, baseline: float, ours: float, *, at_least: float) -> Row:
    ratio = baseline / ours
    return Row(
        job,
        duration(baseline),
        duration(ours),
        f"{ratio:.1f} x as fast",
        f"{at_least:g} x",
        ratio >= at_least,
    )


def time_ratio(job: str, baseline: float, ours: float, *, at_most: float) -> Row:
    ratio = ours / baseline
    return Row(
        job,
        duration(baseline),
        duration(ours),
        f"{ratio:.2f} x the time",
        f"at most {at_most:g} x",
        ratio <= at_most,
    )


def print_table(rows: Iterable[Row]) -> None:
    print("| Job | Baseline | indexed | Result | Target |\n|---|---|---|---|---|")
    table = sys.stdout
    with redirect_stdout(sys.stderr):  # The baselines print too.
        for row in rows:
            target = row.target if row.met else f"{row.target}, **missed**"
            print(
                f"| {row.job} | {row.baseline} | {row.ours} | {row.result} | {target} |",
                file=table,
                flush=True,
            )


@dataclass(frozen=True)
class Setting:
    """Real text as JSONL, in two sizes, and an empty folder for output."""

    corpus: Path
    large_corpus: Path
    scratch: Path
    rounds: int
    tokenizers: Path | None = None  # Files that need not be downloaded.
    only: tuple[str, ...] = ()  # Words that choose among the tokenizers.
    every: int = 1  # A tokenizer's library encodes one batch in this many.


# A process starts with its parent's peak memory on record, so a small one must do the launching.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_python(*arguments: object) -> float:
    """Run a whole Python process. Returns the peak memory, in MB, of the largest process in it."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if result.returncode:
        raise RuntimeError(result.stderr)
    return int(result.stdout) * 1024 / 1e6


def require_same_files(ours: object, theirs: object) -> None:
    for ending in (".bin", ".idx"):
        if not filecmp.cmp(f"{ours}{ending}", f"{theirs}{ending}", shallow=False):
            raise RuntimeError(f"{ours}{ending} differs from {theirs}{ending}")
