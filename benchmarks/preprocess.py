"""The main job, against the fastest tokenizer alone."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, Setting, best_seconds, run_python, time_ratio
from indexed.format.manifest import read_manifest

GPT2 = "openai-community/gpt2"
MEMORY_LIMIT_MB = 400

_ENCODE_FILES = """
import sys, awkward, gigatoken
rows = gigatoken.Tokenizer(sys.argv[1]).encode_files(gigatoken.JsonlFileSource([sys.argv[2]], field="text"))
open(sys.argv[3], "w").write(str(awkward.sum(awkward.num(rows)) + len(rows)))
"""


def run_tool(source: object, prefix: Path, *flags: object) -> float:
    """The whole command, with 2 workers. Returns its peak memory."""
    common = ["--input", source, "--output-prefix", prefix, "--workers", 2, "--force"]
    return run_python("tools/preprocess_data.py", *common, *flags)


def megabytes(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:,.0f} MB"


def rows(setting: Setting) -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    tokenizer, count = hf_hub_download(GPT2, "tokenizer.json"), setting.scratch / "count"
    prefix, large = setting.scratch / "o", setting.large_corpus
    run_tool(setting.corpus, prefix, "--append-eod")  # Fills the cache, as any first run does.
    small_peak = run_tool(setting.corpus, prefix, "--append-eod")
    their_peaks, our_peaks = [], []

    def remove_output() -> None:
        for path in setting.scratch.glob("o_*"):
            path.unlink()

    times = best_seconds(
        lambda: their_peaks.append(run_python("-c", _ENCODE_FILES, tokenizer, large, count)),
        remove_output,
        lambda: our_peaks.append(run_tool(large, prefix, "--append-eod")),
        rounds=setting.rounds,
    )
    manifest = read_manifest(f"{prefix}_text_document")
    if manifest is None or manifest.totals.tokens != json.loads(count.read_text()):
        raise RuntimeError("the two sides counted different numbers of tokens")
    yield time_ratio(
        f"GPT-2, {megabytes(large)}, against gigatoken's `encode_files`", *times[::2], at_most=0.9
    )
    peak = max(our_peaks)
    yield Row(
        "The same: peak memory of a process",
        f"{max(their_peaks):,.0f} MB",
        f"{peak:.0f} MB",
        f"{small_peak:.0f} MB for {megabytes(setting.corpus)}",
        f"at most {MEMORY_LIMIT_MB} MB",
        peak <= MEMORY_LIMIT_MB,
    )
