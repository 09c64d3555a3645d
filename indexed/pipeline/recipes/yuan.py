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
from indexed.executors.local import LocalExecutor
from indexed.pipeline.job import Job, refuse_replacing_inputs
from indexed.pipeline.outputs import IndexedOutput
from indexed.pipeline.recipes.base import Encode
from indexed.pipeline.recipes.text import TextRecipe
from indexed.pipeline.run import run_job
from indexed.pipeline.summary import OnProgress, Summary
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
    workers: int | None,
    force: bool,
    progress: OnProgress | None,
) -> Iterator[Summary]:
    if len(folders) != 1:
        raise OptionError(f"Yuan's recipe takes one input folder, not {len(folders)}")
    files = _chosen_files(os.path.expanduser(folders[0]), data_idx)
    output_path = os.path.expanduser(output_path)
    reading = ReadOptions(encoding=encoding, max_record_bytes=max_record_bytes, drop_undecodable=True)
    loaded = load_tokenizer(tokenizer_path, type="Yuan")
    tokenizer = cast(Reference, loaded).for_this_machine()
    recipe = _YuanRecipe(
        tokenizer=tokenizer,
        engine=choose_engine(tokenizer, "auto"),
        dtype=np.dtype(np.int32),
        append_eod=True,
        splitter=_Separator(sentence_splitter) if sentence_splitter else None,
    )
    level = "sentence" if sentence_splitter else "document"
    prefixes = [os.path.join(output_path, f"{os.path.basename(path)}_{level}_context") for path in files]
    jobs = [
        Job(
            sources=[Source.of(path, "text")],
            reading=reading,
            recipe=recipe,
            output=IndexedOutput([prefix]),
            work_folder=f"{prefix}.partial",
            on_error=on_error,
            may_be_empty=True,
        )
        for path, prefix in zip(files, prefixes, strict=True)
    ]
    refuse_replacing_inputs(jobs)
    with LocalExecutor(workers) as executor:
        for job in jobs:
            yield run_job(job, executor, force=force, progress=progress, started=time.perf_counter())
