"""The whole job with each current tokenizer, against its reference library alone on both cores.

The library runs in two processes, so that no part of its work is serial. Its time is that of loading the
tokenizer, parsing the lines and encoding. Comparing its ids with ours is not timed.
"""

import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

import indexed
from benchmarks.harness import Row, Setting, best_seconds, speedup
from benchmarks.preprocess import MEMORY_LIMIT_MB, run_tool
from benchmarks.published import Published, chosen
from indexed.text.engines import choose_engine
from indexed.text.tokenizer import load_tokenizer

PROCESSES, BATCH_TEXTS = 2, 64
LIMITED_VOCABULARY = 150_000


class Checked(NamedTuple):
    seconds: float
    texts: int
    wrong_lines: list[int]


def _library(published: Published, path: Path) -> Callable[[list[str]], list[Any]]:
    """The library's fastest way to encode a batch on one thread."""
    if published.library == "tokenizers":
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        from tokenizers import Tokenizer

        built = Tokenizer.from_file(str(path))
        built.no_truncation()
        built.no_padding()
        return built.encode_batch_fast
    if published.library == "sentencepiece":
        from sentencepiece import SentencePieceProcessor

        return partial(SentencePieceProcessor(str(path)).encode, num_threads=1)
    from tiktoken import Encoding

    backend = load_tokenizer(path, **published.options).backend()
    encoding = Encoding(
        "ranks", pat_str=backend.pattern, mergeable_ranks=backend.ranks, special_tokens=backend.specials
    )
    # Allowing special tokens is slow, so only a text that may hold one pays for it.
    starts = re.compile("|".join({re.escape(token[:4]) for token in backend.specials}) or "^(?!)")

    def encode(text: str) -> Any:
        text = backend.normalize(text) if backend.normalize else text
        allowed = "all" if backend.specials and starts.search(text) else set()
        return encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())

    return lambda texts: list(map(encode, texts))


def _check_share(
    published: Published, path: Path, corpus: Path, prefix: str, every: int, share: int
) -> Checked:
    dataset = indexed.MMapIndexedDataset(prefix)
    starts, texts, wrong, encoding_seconds = dataset.document_indices, 0, [], 0.0
    started = time.perf_counter()
    encode = _library(published, path)
    loading_seconds = time.perf_counter() - started
    with open(corpus, "rb") as file:
        for number in count():
            if not (lines := list(islice(file, BATCH_TEXTS))):
                break
            if number % (PROCESSES * every) != share * every:
                continue
            started = time.perf_counter()
            encoded = encode([msgspec.json.decode(line)["text"] for line in lines])
            encoding_seconds += time.perf_counter() - started
            for line, row in enumerate(encoded, number * BATCH_TEXTS):
                ours = dataset[starts[line]] if starts[line] < starts[line + 1] else []
                if not np.array_equal(ours, getattr(row, "ids", row)):
                    wrong.append(line + 1)
            texts += len(lines)
    return Checked(loading_seconds + every * encoding_seconds, texts, wrong)


def check(published: Published, path: Path, corpus: Path, prefix: Path, every: int = 1) -> Checked:
    """Encode one batch in `every` with the library, and compare that with the output at `prefix`."""
    task = partial(_check_share, published, path, corpus, f"{prefix}_text_document", every)
    with multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
        seconds, texts, wrong = zip(*pool.map(task, range(PROCESSES), chunksize=1), strict=True)
    return Checked(sum(seconds) / PROCESSES, sum(texts), sorted(line for lines in wrong for line in lines))


def warm_job(published: Published, path: Path, corpus: Path, prefix: Path) -> Callable[[], float]:
    """Fills the caches, as any first run does. The job returns its peak memory."""
    if reason := choose_engine(load_tokenizer(path, **published.options)).reason:
        raise RuntimeError(f"{published.name} would run on the reference: {reason}")
    flags = [f"--tokenizer-{name}={value}" for name, value in published.options.items()]
    with open(corpus, "rb") as file:
        (start := prefix.with_name("start.jsonl")).write_bytes(b"".join(islice(file, 100)))
    run_tool(start, prefix, "--tokenizer", path, *flags)
    return partial(run_tool, corpus, prefix, "--tokenizer", path, *flags)


def _row(published: Published, path: Path, setting: Setting) -> Row:
    prefix, peaks = setting.scratch / "ours", []
    job = warm_job(published, path, setting.corpus, prefix)
    (ours,) = best_seconds(lambda: peaks.append(job()), rounds=setting.rounds)
    # The baseline takes long, which evens out the noise by itself.
    theirs = check(published, path, setting.corpus, prefix, setting.every)
    name = f"{published.name}, against `{published.library}`"
    if setting.every > 1:
        name += f" (timed on 1/{setting.every} of the text)"
    row = speedup(name, theirs.seconds, ours, at_least=published.speedup)
    is_limited = load_tokenizer(path, **published.options).vocab_size <= LIMITED_VOCABULARY
    result = f"{row.result}; {max(peaks):.0f} MB; {len(theirs.wrong_lines)} of {theirs.texts:,} texts differ"
    if theirs.wrong_lines:
        result += f", first on line {theirs.wrong_lines[0]}"
    target = f"{row.target}; {MEMORY_LIMIT_MB} MB" if is_limited else row.target
    fits = max(peaks) <= MEMORY_LIMIT_MB or not is_limited
    return Row(name, row.baseline, row.ours, result, target, row.met and fits and not theirs.wrong_lines)


def rows(setting: Setting) -> Iterator[Row]:
    return (_row(published, path, setting) for published, path in chosen(setting))
