"""Joining datasets end to end."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from indexed.errors import OptionError, OutputExistsError
from indexed.format.append import append_dataset, check_appendable, megatron_dtype
from indexed.format.discovery import find_datasets
from indexed.format.index import Index
from indexed.format.index_writer import IndexSpool
from indexed.format.merged_manifest import manifests_to_join, write_joined_manifest
from indexed.format.paths import bin_path, dataset_prefix, idx_path, publish_dataset
from indexed.storage.atomic import StrPath
from indexed.storage.places import is_taken, scratch_folder


def merge(inputs: StrPath | Iterable[StrPath], output_prefix: StrPath, *, force: bool = False) -> str:
    """Join datasets into one, in constant memory, and return its prefix.

    `inputs` are prefixes, folders or globs. Modes are kept if the inputs have them, and so is
    the manifest if each has one.
    """
    prefix = dataset_prefix(output_prefix)
    if not os.path.basename(prefix):
        raise OptionError(f"the output prefix {prefix!r} lacks a name: try {os.path.join(prefix, 'merged')}")
    for path in (idx_path(prefix), bin_path(prefix)):
        if is_taken(path) and not force:
            raise OutputExistsError(f"{path} exists: choose another prefix, or replace it with --force")

    parts = [Index(idx_path(found), mmap=False) for found in find_datasets(inputs, output=prefix)]
    dtype = megatron_dtype(parts[0])
    multimodal = any(part.has_modes for part in parts)
    for part in parts:
        check_appendable(part, dtype, multimodal=multimodal)
    manifests = manifests_to_join(parts)

    with scratch_folder(prefix) as folder, closing(IndexSpool(folder, multimodal=multimodal)) as spool:
        staged_bin, staged_idx = Path(folder, "tokens"), Path(folder, "index")
        with open(staged_bin, "wb") as tokens:
            for part in parts:
                append_dataset(part, tokens, spool)
        spool.write_index(staged_idx, dtype)
        manifest = (
            write_joined_manifest(Path(folder, "manifest"), manifests, staged_idx) if manifests else None
        )
        publish_dataset(prefix, staged_bin=staged_bin, staged_idx=staged_idx, staged_manifest=manifest)
    return prefix
