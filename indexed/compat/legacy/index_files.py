"""Megatron-DeepSpeed's `--train-*-path` arguments, which pin the order of training samples to files."""

from collections.abc import Mapping
from os.path import expanduser
from pathlib import Path

import numpy as np

from indexed.compat.legacy import host
from indexed.errors import FormatError, OptionError
from indexed.storage.atomic import StrPath, atomic_write

TABLES = {"doc_idx": "document_index", "sample_idx": "sample_index", "shuffle_idx": "shuffle_index"}


def load_table(path: Path) -> np.ndarray:
    try:
        table = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise FormatError(f"{path} is not an index in .npy format: {error}") from None
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "iu":
        raise FormatError(f"{path} is not an index: it must be one array of whole numbers")
    return table


def named_files(data_prefix: StrPath, data_cache_path: StrPath | None) -> dict[str, Path]:
    """By table, or `desc`. A relative name is sought in the folders of Megatron's cache."""
    folders = [Path(data_prefix).parent / "index-cache", *([data_cache_path] if data_cache_path else [])]
    files = {}
    for table in (*TABLES, "desc"):
        if name := host.argument(f"train_{table}_path"):
            places = [Path(expanduser(folder), expanduser(name)).absolute() for folder in folders]
            files[table] = next(filter(Path.is_file, places), places[-1])
    return files


def pin(files: Mapping[str, Path], built: Mapping[str, np.ndarray], desc: str) -> dict[str, Path]:
    """The tables to read from `files`. Those that are absent are written from `built`, for later runs."""
    found = {table: load_table(path) for table, path in files.items() if table != "desc" and path.is_file()}
    if len(found) < len(TABLES):
        # What is not in a file comes from this run, and must belong with the rest.
        for table, array in found.items():
            ours = built[table]
            if not (array.shape == ours.shape if table == "shuffle_idx" else np.array_equal(array, ours)):
                raise OptionError(
                    f"{files[table]} was made for other data or options: give existing files for all of "
                    "train_doc_idx_path, train_sample_idx_path and train_shuffle_idx_path, or for none"
                )
    elif len(found["shuffle_idx"]) != len(found["sample_idx"]) - 1:
        raise OptionError(f"{files['shuffle_idx']} and {files['sample_idx']} are from different runs")
    for table, path in files.items():
        if not path.is_file():
            with atomic_write(path) as file:
                if table == "desc":
                    file.write(desc.encode())
                else:
                    np.save(file, built[table])
    return {table: files[table] for table in found}
