"""What a file costs with --per-file, when it holds next to no text."""

import resource
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import indexed
from benchmarks.harness import Row, Setting, duration, require_same_files
from benchmarks.preprocess import run_tool

_FILES = 200
_TARGET_SECONDS = 10


def _cpu_seconds(source: Path, output: Path, *flags: str) -> float:
    """Those of the command and all its workers."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_tool(source, output, "--append-eod", *flags)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def rows(setting: Setting) -> Iterator[Row]:
    texts, tokens, one = (setting.scratch / name for name in ("texts", "tokens", "one"))
    texts.mkdir()
    with open(setting.corpus, "rb") as corpus:
        for number, line in enumerate(islice(corpus, _FILES)):
            (texts / f"{number}.jsonl").write_bytes(line)
    _cpu_seconds(texts, one)  # Fills the cache, as any first run does.
    together = apart = float("inf")
    for _ in range(setting.rounds):
        shutil.rmtree(tokens, ignore_errors=True)
        together = min(together, _cpu_seconds(texts, one))
        apart = min(apart, _cpu_seconds(texts, tokens, "--per-file"))
    require_same_files(indexed.merge(tokens, setting.scratch / "merged"), f"{one}_text_document")
    yield Row(
        f"{_FILES} one-line files with `--per-file`, against one dataset of them, in CPU time",
        duration(together),
        duration(apart),
        f"{duration(apart / _FILES)} a file",
        f"at most {_TARGET_SECONDS} s",
        apart <= _TARGET_SECONDS,
    )
