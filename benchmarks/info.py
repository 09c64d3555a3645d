"""`indexed info` as a whole process, beside one that only imports numpy."""

from collections.abc import Iterator

from benchmarks.harness import Row, Setting, best_seconds, duration, run_python
from benchmarks.preprocess import megabytes, run_tool

LIMIT_SECONDS = 1


def rows(setting: Setting) -> Iterator[Row]:
    prefix = setting.scratch / "o"
    run_tool(setting.large_corpus, prefix, "--append-eod")
    start, ours = best_seconds(
        lambda: run_python("-c", "import numpy"),
        lambda: run_python("-m", "indexed", "info", f"{prefix}_text_document"),
        rounds=setting.rounds,
    )
    yield Row(
        f"info on the tokens of {megabytes(setting.large_corpus)}, against importing numpy",
        duration(start),
        duration(ours),
        f"{ours / start:.2f} x the time",
        f"under {LIMIT_SECONDS} s",
        ours < LIMIT_SECONDS,
    )
