"""Finds the files of a Hugging Face dataset, on the hub or in a folder."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from indexed.errors import MissingDependencyError, OptionError
from indexed.text.inputs.options import DatasetPin
from indexed.text.inputs.records import listed
from indexed.text.inputs.remote import naming_failures
from indexed.text.inputs.sources import Source, split_endings


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def is_dataset(name: str) -> bool:
    return (name.startswith("hf:") and not name.startswith("hf://")) or _is_saved(Path(name))


def _chosen(name: str, split: str | None, splits: Iterable[str]) -> str:
    split, names = split or "train", list(map(str, splits))
    if split not in names:
        raise OptionError(
            f"{name} has no split {split!r}; the splits are {listed(names)}; choose with `split`"
        )
    return split


def _saved(name: str, split: str | None) -> tuple[list[Source], DatasetPin]:
    folder = Path(name)
    if (index := folder / "dataset_dict.json").is_file():
        split = _chosen(name, split, json.loads(index.read_bytes())["splits"])
        folder /= split
    elif split:
        raise OptionError(f"{name} was saved without splits: leave out `split`")
    state = json.loads((folder / "state.json").read_bytes())
    sources = [Source.of(str(folder / file["filename"]), "arrow") for file in state["_data_files"]]
    return sources, DatasetPin(name, None, split, state["_fingerprint"])


def _own_format(builder: Any, files: list[str]) -> str | None:
    """The format in which the files can be read where they lie, if the dataset's card changes nothing."""
    if any(
        getattr(builder.config, option, None) for option in ("field", "filters", "columns", "encoding_errors")
    ):
        return None
    if builder.name in ("parquet", "arrow"):
        return str(builder.name)
    is_json = builder.name == "json" and builder.config.encoding == "utf-8"
    return "jsonl" if is_json and all(split_endings(file)[1] == "jsonl" for file in files) else None


def _cached(
    name: str, split: str | None, builder: Any, revision: str | None
) -> tuple[list[Source], DatasetPin]:
    """Offline, `datasets` gives the latest copy that it has prepared, whichever revision is asked for."""
    commit = Path(builder.cache_dir).name
    if revision not in (None, commit):
        raise OptionError(
            f"the hub is set offline, and the cached copy of {name} is of commit {commit}, not {revision}: "
            "give that as `dataset_revision`, or go online"
        )
    split = _chosen(name, split, builder.info.splits)
    return _prepared(builder, split), DatasetPin(name, builder.config.name, split, commit)


def _prepared(builder: Any, split: str) -> list[Source]:
    builder.download_and_prepare()
    return [Source.of(file["filename"], "arrow") for file in builder.as_dataset(split).cache_files]


def _loaded(
    name: str, split: str | None, config: str | None, revision: str | None
) -> tuple[list[Source], DatasetPin]:
    try:
        import datasets
    except ImportError as error:
        raise MissingDependencyError.of("datasets", f"Reading hf:{name}") from error
    if not os.path.isdir(name):
        if datasets.config.HF_HUB_OFFLINE:
            return _cached(name, split, datasets.load_dataset_builder(name, config), revision)
        from huggingface_hub import HfApi

        revision = HfApi().dataset_info(name, revision=revision).sha
    builder = datasets.load_dataset_builder(name, config, revision=revision)
    split = _chosen(name, split, builder.config.data_files)
    files = list(builder.config.data_files[split])
    if own := _own_format(builder, files):
        sources = [replace(Source.of(file, own), format_was_given=False) for file in files]
    else:
        sources = _prepared(builder, split)
    return sources, DatasetPin(name, builder.config.name, split, revision)


def dataset_sources(
    name: str, *, split: str | None, config: str | None, revision: str | None
) -> tuple[list[Source], DatasetPin]:
    name = os.path.expanduser(name.removeprefix("hf:"))
    if os.path.isdir(name):
        name = os.path.abspath(name)
        if revision:
            raise OptionError(f"{name} is a folder, which has no revisions: leave out `dataset_revision`")
    with naming_failures(f"hf:{name}"):
        if not _is_saved(Path(name)):
            return _loaded(name, split, config, revision)
        if config:
            raise OptionError(f"{name} is a saved dataset, which has no configs: leave out `dataset_config`")
        return _saved(name, split)
