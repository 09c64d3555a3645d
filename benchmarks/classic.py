"""Against Megatron's classic recipe: a Pool that calls the tokenizer for each line, into its builder."""

import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial

from benchmarks.harness import Row, Setting, best_seconds, require_same_files, run_python, speedup
from benchmarks.preprocess import GPT2, megabytes, run_tool

BERT = "google-bert/bert-base-uncased"
NO_SPECIALS = "--tokenizer-hf-no-include-special-tokens"
JOBS = {
    "GPT-2": (GPT2, "document", ["--append-eod"], 30),
    "BERT WordPiece": (BERT, "document", [NO_SPECIALS], 8),
    "BERT WordPiece with sentence splitting": (BERT, "sentence", [NO_SPECIALS, "--split-sentences"], 3),
}


@cache
def _tools(model: str, level: str) -> tuple[Callable, Callable]:
    from nltk.tokenize import PunktTokenizer
    from transformers import AutoTokenizer

    encode = partial(AutoTokenizer.from_pretrained(model).encode, add_special_tokens=False)
    return encode, PunktTokenizer("english").tokenize if level == "sentence" else lambda text: [text]


def _sequences(model: str, level: str, line: str) -> list[list[int]]:
    encode, split = _tools(model, level)
    sequences = list(filter(None, map(encode, split(json.loads(line)["text"]))))
    if sequences and model == GPT2:
        sequences[-1].append(50256)
    return sequences


def classic_recipe(model: str, level: str, source: str, prefix: str) -> None:
    import numpy as np
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    _tools(model, level)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    with multiprocessing.get_context("fork").Pool(2) as pool, open(source, encoding="utf-8") as lines:
        for sequences in pool.imap(partial(_sequences, model, level), lines, 32):
            builder.add_document([token for row in sequences for token in row], list(map(len, sequences)))
    builder.finalize(f"{prefix}.idx")


def rows(setting: Setting) -> Iterator[Row]:
    ours, theirs = setting.scratch / "ours", setting.scratch / "theirs"
    for name, (model, level, flags, target) in JOBS.items():
        baseline = partial(run_python, "-m", "benchmarks.classic", model, level, setting.corpus, theirs)
        job = partial(run_tool, setting.corpus, ours, "--tokenizer", model, *flags)
        # The baseline takes minutes, which evens out the noise by itself.
        times = best_seconds(baseline, rounds=1) + best_seconds(job, rounds=setting.rounds)
        require_same_files(f"{ours}_text_{level}", theirs)
        yield speedup(
            f"{name}, {megabytes(setting.corpus)}, against the classic recipe", *times, at_least=target
        )


if __name__ == "__main__":
    classic_recipe(*sys.argv[1:])
