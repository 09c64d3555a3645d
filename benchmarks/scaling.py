"""What Ray and the journal cost, and whether memory grows with the input."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import indexed
from benchmarks.harness import Row, Setting, duration, require_same_files, time_ratio
from benchmarks.preprocess import megabytes, run_tool
from indexed.pipeline import workspace
from indexed.pipeline.journal import JournalWriter
from tests.loopback import isolated, require_isolation

TINY_DOCUMENTS = 50_000_000
# Peak memory varies by a few percent with how units happen to overlap.
SAME_MEMORY = 1.15


def _build(source: object, prefix: object, **options: Any) -> None:
    indexed.preprocess(str(source), str(prefix), append_eod=True, workers=2, force=True, **options)


def _seconds_after_start_up(source: str, prefix: str, executor: str) -> float:
    """From the first tenth of the input to the last unit, by when every worker has its tokenizer."""
    marks: list[tuple[float, int]] = []
    _build(
        source,
        prefix,
        executor=executor,
        progress=lambda at: marks.append((time.perf_counter(), at.bytes_done)),
    )
    end, total = marks[-1]
    start, done = next(mark for mark in marks if mark[1] >= total / 10)
    return (end - start) * total / (total - done)


def _compare_executors(source: str, scratch: str, rounds: str) -> None:
    require_isolation()
    times: dict[str, list[float]] = {"local": [], "ray": []}
    for _ in range(int(rounds)):
        for name, seconds in times.items():
            seconds.append(_seconds_after_start_up(source, f"{scratch}/{name}", name))
    print(json.dumps([min(seconds) for seconds in times.values()]))


def _ray_row(setting: Setting) -> Row:
    arguments = (setting.large_corpus, setting.scratch, setting.rounds)
    command = isolated("env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "benchmarks.scaling", *arguments)
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    require_same_files(setting.scratch / "ray_text_document", setting.scratch / "local_text_document")
    job = f"Ray against local workers, {megabytes(setting.large_corpus)}, at the rate after start-up"
    return time_ratio(job, *json.loads(output.splitlines()[-1]), at_most=1.3)


def _journal_row(setting: Setting) -> Row:
    """Appending counts in full. Syncing waits on a thread beside the work, so its CPU time counts."""
    spent: list[float] = []

    def timed(function: Callable[..., None], clock: Callable[[], float]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            start = clock()
            function(*arguments)
            spent.append(clock() - start)

        return call

    with (
        patch.object(JournalWriter, "append", timed(JournalWriter.append, time.perf_counter)),
        patch.object(workspace, "_keep_syncing", timed(workspace._keep_syncing, time.thread_time)),
    ):
        start = time.perf_counter()
        _build(setting.large_corpus, setting.scratch / "journalled")
        whole = time.perf_counter() - start
    share = sum(spent) / whole
    job = "The parent's journal and sync work, against the whole job"
    return Row(job, duration(whole), duration(sum(spent)), f"{share:.2%} of it", "under 3%", share < 0.03)


def _memory_row(job: str, small: Path, large: Path, scratch: Path) -> Row:
    before, after = (run_tool(source, scratch / "o") for source in (small, large))
    result, target = f"{after / before:.2f} x the memory", f"at most {SAME_MEMORY} x"
    return Row(job, f"{before:.0f} MB", f"{after:.0f} MB", result, target, after <= before * SAME_MEMORY)


def _one_token_documents(path: Path, count: int) -> Path:
    with open(path, "wb") as file:
        file.writelines(b'{"text":"a"}\n' * 1000 for _ in range(count // 1000))
    return path


def rows(setting: Setting) -> Iterator[Row]:
    scratch = setting.scratch
    run_tool(setting.corpus, scratch / "o")  # Fetches the tokenizer, which the namespace cannot.
    yield _ray_row(setting)
    yield _journal_row(setting)
    job = f"Peak memory of a process, {megabytes(setting.large_corpus)} against {megabytes(setting.corpus)}"
    yield _memory_row(job, setting.corpus, setting.large_corpus, scratch)
    counts = (TINY_DOCUMENTS // 10, TINY_DOCUMENTS)
    small, large = (_one_token_documents(scratch / f"{count}.jsonl", count) for count in counts)
    yield _memory_row(f"The same, {counts[1]:,} one-token documents against a tenth", small, large, scratch)
    if len(indexed.MMapIndexedDataset(scratch / "o_text_document")) != TINY_DOCUMENTS:
        raise RuntimeError("some one-token documents are missing")


if __name__ == "__main__":
    _compare_executors(*sys.argv[1:])
