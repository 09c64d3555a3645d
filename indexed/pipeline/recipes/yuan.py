"""Yuan 2.0's recipe: a dataset for each text file, from cleaned lines."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from indexed.errors import MissingFileError, OptionError
from indexed.executors.choice import choose_executor
from indexed.format.shards import Shard
from indexed.pipeline.job import Caps, Job
from indexed.pipeline.mirror import InputFile, Mirror
from indexed.pipeline.outputs import IndexedOutput, Output
from indexed.pipeline.per_file import run_files
from indexed.pipeline.planning import JobTemplate
from indexed.pipeline.recipes.base import Encode
from indexed.pipeline.recipes.text import TextRecipe
from indexed.pipeline.summary import FilesFailedError, OnProgress, Summary, summarize_files
from indexed.text.engines import choose_engine
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.sources import Source, files_under
from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.reference import Reference


@dataclass(frozen=True)
class _Separator:
    separator: str

    def settings(self) -> dict[str, Any]:
        return {"separator": self.separator}

    def split(self, text: str) -> list[str]:
        return [sentence for sentence in map(str.strip, text.split(self.separator)) if sentence]


def _cleaned(values: Sequence[str]) -> tuple[str] | None:
    text = values[0].removeprefix("<n>").strip()
    text = text.replace("<n>", "\n").replace("▃", "").replace("[SEP]", "<sep>")
    return (text,) if text.strip("\n") else None


class _YuanRecipe(TextRecipe):
    def options(self) -> dict[str, Any]:
        return {**super().options(), "recipe": "yuan"}

    def start(self, *, is_first: bool) -> Encode:
        encode = super().start(is_first=is_first)
        return lambda records: encode(records.refined(_cleaned))


class _YuanTemplate(JobTemplate):
    def job(self, sources: list[Source], prefix: str) -> Job:
        return super().job(sources, f"{prefix}_{'sentence' if self.recipe.splitter else 'document'}_context")

    def _output(self, prefix: str) -> Output:
        return IndexedOutput([prefix])


def _chosen_files(folder: str, data_idx: str | None) -> list[str]:
    files = [folder] if os.path.isfile(folder) else files_under(folder)
    files = [path for path in files if ".py" not in os.path.basename(path)]
    if not files:
        raise MissingFileError(f"{folder} holds no input files")
    # Checked on the whole list, since other jobs may take the other parts of it.
    name, count = Counter(map(os.path.basename, files)).most_common(1)[0]
    if count > 1:
        raise OptionError(f"{count} files under {folder} are named {name}, and would share one output")
    if data_idx is None:
        return files
    if match := re.fullmatch(r"(\d+)(?:-(\d+))?", data_idx):
        first = int(match[1])
        stop = int(match[2] or first + 1)
        if first < min(stop, len(files)):
            return files[first:stop]
    raise OptionError(f"`data_idx={data_idx!r}` picks none of the {len(files)} files: give I or A-B, from 0")


def preprocess_yuan(
    folders: Sequence[str],
    output_path: str,
    *,
    tokenizer_path: str,
    data_idx: str | None,
    sentence_splitter: str | None,
    encoding: str,
    max_record_bytes: int,
    on_error: str,
    shard: str | None,
    workers: int | None,
    executor: str,
    ray_address: str | None,
    force: bool,
    progress: OnProgress | None,
) -> Iterator[Summary]:
    """Each file's summary. Those that failed are in the error that comes after the others."""
    started = time.perf_counter()
    if len(folders) != 1:
        raise OptionError(f"Yuan's recipe takes one input folder, not {len(folders)}")
    files = _chosen_files(os.path.expanduser(folders[0]), data_idx)
    output_path = os.path.expanduser(output_path)
    reading = ReadOptions(encoding=encoding, max_record_bytes=max_record_bytes, drop_undecodable=True)
    part = None if shard is None else Shard.parse(shard)
    pool = choose_executor(executor, workers=workers, ray_address=ray_address)
    loaded = cast(Reference, load_tokenizer(tokenizer_path, type="Yuan"))
    tokenizer = loaded.for_this_machine() if pool.is_local else loaded
    recipe = _YuanRecipe(
        tokenizer=tokenizer,
        engine=choose_engine(tokenizer, "auto"),
        dtype=np.dtype(np.int32),
        append_eod=True,
        splitter=_Separator(sentence_splitter) if sentence_splitter else None,
    )
    template = _YuanTemplate(reading=reading, recipe=recipe, flat=False, on_error=on_error, caps=Caps())
    inputs = [InputFile(Source.of(path, "text"), os.path.basename(path)) for path in files]
    mirror = Mirror(template, inputs, output_path)
    with pool:
        done, failed = run_files(template, mirror, pool, shard=part, force=force, progress=progress)
    yield from (each.summary for each in done)
    if failed:
        summary = summarize_files(recipe, [], failed, seconds=time.perf_counter() - started)
        raise FilesFailedError.of(summary, total=len(done) + len(failed))
