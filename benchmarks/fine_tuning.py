"""Packing against a sort, and conversations against a Pool over `apply_chat_template`."""

import json
import multiprocessing
import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import indexed
from benchmarks.harness import Row, Setting, best_seconds, run_python, speedup, time_ratio
from benchmarks.preprocess import megabytes, run_tool
from indexed.order.packing import pack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 4096


@cache
def _tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


def _ids(line: str) -> list[int]:
    return _tokenizer().apply_chat_template(json.loads(line)["messages"], return_dict=False)


def pool_recipe(source: str, output: str) -> None:
    """It makes no mask and no index, which favours it."""
    _tokenizer()
    with (
        multiprocessing.get_context("fork").Pool(2) as pool,
        open(source) as lines,
        open(output, "wb") as file,
    ):
        for ids in pool.imap(_ids, lines, 32):
            file.write(np.array(ids, np.uint16).data)


def _chat_row(setting: Setting) -> Row:
    source, theirs, ours = (setting.scratch / name for name in ("chat.jsonl", "theirs.bin", "ours"))
    with open(setting.corpus, "rb") as lines, open(source, "w") as file:
        for text in (json.loads(line)["text"] for line in lines.readlines(50_000_000)):
            size = len(text) // 4 + 1
            turns = [
                {"role": role, "content": text[number * size : (number + 1) * size] + "."}
                for number, role in enumerate(["user", "assistant"] * 2)
            ]
            print(json.dumps({"messages": turns}), file=file)
    job = partial(run_tool, source, ours, "--tokenizer", MODEL, "--chat-key", "messages")
    times = best_seconds(partial(run_python, "-m", __name__, source, theirs), rounds=1)
    times += best_seconds(job, rounds=setting.rounds + 1)
    if theirs.read_bytes() != ours.with_name("ours_messages_document.bin").read_bytes():
        raise RuntimeError("the two sides gave different ids")
    return speedup(
        f"Conversations, {megabytes(source)}, against a Pool over `apply_chat_template`", *times, at_least=5
    )


def rows(setting: Setting) -> Iterator[Row]:
    run_tool(setting.corpus, setting.scratch / "o", "--append-eod")
    packed = indexed.PackedDataset(setting.scratch / "o_text_document", seq_length=WINDOW)
    share = packed.counts.padding / (packed.counts.windows * WINDOW)
    yield Row(
        f"Padding, the corpus in windows of {WINDOW:,}", "", "", f"{share:.3%}", "under 0.5%", share < 0.005
    )

    lengths = np.random.default_rng(0).choice(packed.data.sequence_lengths, 10_000_000)
    times = best_seconds(
        partial(np.argsort, lengths, kind="stable"),
        lambda: pack(lengths, WINDOW, "split", np.random.RandomState(0)),
        rounds=setting.rounds + 1,
    )
    yield time_ratio(f"Packing {len(lengths):,} documents, against a stable argsort", *times, at_most=2)
    yield _chat_row(setting)


if __name__ == "__main__":
    pool_recipe(*sys.argv[1:])
