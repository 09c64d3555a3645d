"""Jobs on many files. With few cores, the parent's share of the CPU time tells how far a job would scale."""

import json
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from isal import igzip

import indexed
from benchmarks.harness import Row, Setting, best_seconds, duration, require_same_files, time_ratio
from benchmarks.preprocess import megabytes, run_tool
from indexed.executors.ray_connection import connect
from indexed.text.inputs.compression import zstd
from tests.loopback import isolated, require_isolation

FILES = 60
SMALL_FILES = 20_000
_ENDINGS = {"zstd": "jsonl.zst", "gzip": "jsonl.gz", "Parquet": "parquet"}


def _write_folders(corpus: Path, scratch: Path) -> None:
    import pyarrow.json
    import pyarrow.parquet

    for name in _ENDINGS:
        (scratch / name).mkdir()
    size = corpus.stat().st_size // FILES + 1
    with open(corpus, "rb") as plain:
        for number in range(FILES):
            data = plain.read(size) + plain.readline()
            paths = {name: scratch / name / f"{number:02}.{ending}" for name, ending in _ENDINGS.items()}
            paths["zstd"].write_bytes(zstd.compress(data))
            paths["gzip"].write_bytes(igzip.compress(data))
            whole = pyarrow.json.ReadOptions(block_size=len(data))
            table = pyarrow.json.read_json(pyarrow.BufferReader(data), whole)
            pyarrow.parquet.write_table(table, paths["Parquet"], row_group_size=1000)


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _parent_seconds(folder: Path, prefix: Path, **options: Any) -> float:
    """The CPU time of all the parent's threads, from when it has its plan until the dataset is published."""
    clock: list[float] = []
    shutil.rmtree(prefix.parent, ignore_errors=True)
    indexed.preprocess(
        folder,
        prefix,
        append_eod=True,
        workers=2,
        progress=lambda _: clock.append(time.process_time()),
        **options,
    )
    return time.process_time() - clock[0]


def _share_row(job: str, parent: float, workers: float, *, at_most: float) -> Row:
    share = parent / (parent + workers)
    result, target = f"{share:.2%} of the CPU time", f"at most {at_most:.1%}"
    return Row(job, duration(parent + workers), duration(parent), result, target, share <= at_most)


def _print_parent_seconds_under_ray(scratch: Path) -> None:
    import ray

    require_isolation()
    connect("local", 2)
    ray.put(0)  # Ray imports its serializers on first use, which is start-up too.
    seconds = [_parent_seconds(scratch / name, scratch / "ray" / "o", executor="ray") for name in _ENDINGS]
    print(json.dumps(seconds))


def _small_files_row(setting: Setting) -> Row:
    folder, joined = setting.scratch / "small", setting.scratch / "small.jsonl"
    folder.mkdir()
    with open(setting.large_corpus, "rb") as corpus:
        lines = list(islice(corpus, SMALL_FILES))
    joined.write_bytes(b"".join(lines))
    for number, line in enumerate(lines):
        (folder / f"{number:05}.jsonl").write_bytes(line)
    seconds = []
    for source in (joined, folder):
        before = _children_seconds()
        run_tool(source, f"{source}.out", "--append-eod")
        seconds.append(_children_seconds() - before)
    require_same_files(f"{folder}.out_text_document", f"{joined}.out_text_document")
    job = f"{len(lines):,} one-line files into one dataset, against one file"
    result = f"{seconds[1]:.1f} CPU seconds"
    return Row(job, duration(seconds[0]), duration(seconds[1]), result, "at most 20", seconds[1] <= 20)


def rows(setting: Setting) -> Iterator[Row]:
    scratch, corpus = setting.scratch, setting.large_corpus
    plain, other = scratch / "plain", scratch / "other" / "o"
    run_tool(setting.corpus, plain, "--append-eod")  # Fills the cache, as any first run does.
    yield _small_files_row(setting)
    _write_folders(corpus, scratch)
    times = best_seconds(
        partial(run_tool, corpus, plain, "--append-eod"),
        partial(run_tool, scratch / "zstd", other, "--append-eod"),
        rounds=setting.rounds,
    )
    yield time_ratio(f"{FILES} zstd files, against {megabytes(corpus)} of plain JSONL", *times, at_most=1.15)

    workers = {}
    for name in _ENDINGS:
        before = _children_seconds()
        parent = _parent_seconds(scratch / name, other)
        workers[name] = _children_seconds() - before
        require_same_files(f"{other}_text_document", f"{plain}_text_document")
        yield _share_row(f"The parent's share, {FILES} {name} files", parent, workers[name], at_most=0.015)

    command = isolated("env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "benchmarks.folders", scratch)
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    require_same_files(scratch / "ray" / "o_text_document", f"{plain}_text_document")
    # The local workers' time stands for Ray's, so that Ray's own services do not flatter the share.
    for name, parent in zip(_ENDINGS, json.loads(output.splitlines()[-1]), strict=True):
        yield _share_row(f"The same under Ray, {name}", parent, workers[name], at_most=0.03)


if __name__ == "__main__":
    _print_parent_seconds_under_ray(Path(sys.argv[1]))
