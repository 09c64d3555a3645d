"""The main job on other formats, against the same text as plain JSONL."""

import gzip
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, Setting, best_seconds, require_same_files, time_ratio
from benchmarks.preprocess import megabytes, run_tool
from indexed.text.inputs.compression import zstd

# Each form's name, ending and limit.
_FORMS = [
    ("Parquet, 1,000 rows a group", "small.parquet", 1.3),
    ("Parquet, one row group", "large.parquet", 1.3),
    ("zstd", "jsonl.zst", 1.3),
    ("gzip", "jsonl.gz", 1.5),
]


def _convert(corpus: Path, path: Path) -> None:
    if path.suffix == ".parquet":
        from pyarrow import json, parquet

        table = json.read_json(corpus, json.ReadOptions(block_size=1 << 26))
        parquet.write_table(table, path, row_group_size=1000 if "small" in path.name else len(table))
        return
    opener = partial(gzip.open, compresslevel=4) if path.suffix == ".gz" else zstd.open
    with open(corpus, "rb") as plain, opener(path, "wb") as packed:
        shutil.copyfileobj(plain, packed, 1 << 22)


def rows(setting: Setting) -> Iterator[Row]:
    corpus, plain, other = setting.large_corpus, setting.scratch / "plain", setting.scratch / "other"
    run_tool(setting.corpus, plain, "--append-eod")  # Fills the cache, as any first run does.
    for name, ending, limit in _FORMS:
        _convert(corpus, path := setting.scratch / f"corpus.{ending}")
        times = best_seconds(
            partial(run_tool, corpus, plain, "--append-eod"),
            partial(run_tool, path, other, "--append-eod"),
            rounds=setting.rounds,
        )
        require_same_files(f"{other}_text_document", f"{plain}_text_document")
        path.unlink()
        yield time_ratio(f"{name}, against {megabytes(corpus)} of plain JSONL", *times, at_most=limit)
