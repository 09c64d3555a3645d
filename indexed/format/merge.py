"""Joining datasets end to end."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from indexed.errors import OptionError, OutputExistsError
from indexed.format.append import append_dataset, check_appendable, megatron_dtype
from indexed.format.discovery import find_datasets
from indexed.format.index import Index
from indexed.format.index_writer import IndexSpool
from indexed.format.joinable import manifests_to_join
from indexed.format.masks import find_masks, mask_prefix
from indexed.format.merged_manifest import write_joined_manifest
from indexed.format.paths import bin_path, dataset_prefix, idx_path, publish_dataset
from indexed.storage.atomic import StrPath
from indexed.storage.places import is_taken, remove_file, scratch_folder


def _check_free(prefix: str, force: bool) -> None:
    for path in (idx_path(prefix), bin_path(prefix)):
        if is_taken(path) and not force:
            raise OutputExistsError(f"{path} exists: choose another prefix, or replace it with --force")


def _staged(parts: list[Index], prefix: str, stack: ExitStack) -> Callable[[], None]:
    """Join the parts in a scratch folder. Returns what publishes them."""
    dtype = megatron_dtype(parts[0])
    multimodal = any(part.has_modes for part in parts)
    for part in parts:
        check_appendable(part, dtype, multimodal=multimodal)
    manifests = manifests_to_join(parts)
    folder = stack.enter_context(scratch_folder(prefix))
    staged_bin, staged_idx = Path(folder, "tokens"), Path(folder, "index")
    with closing(IndexSpool(folder, multimodal=multimodal)) as spool:
        with open(staged_bin, "wb") as tokens:
            for part in parts:
                append_dataset(part, tokens, spool)
        spool.write_index(staged_idx, dtype)
    manifest = write_joined_manifest(Path(folder, "manifest"), manifests, staged_idx) if manifests else None
    return partial(
        publish_dataset, prefix, staged_bin=staged_bin, staged_idx=staged_idx, staged_manifest=manifest
    )


def merge(inputs: StrPath | Iterable[StrPath], output_prefix: StrPath, *, force: bool = False) -> str:
    """Join datasets into one, in constant memory, and return its prefix.

    `inputs` are prefixes, folders or globs. Modes are kept if the inputs have them, and so are
    the manifest and the loss mask if each has one.
    """
    prefix = dataset_prefix(output_prefix)
    if not os.path.basename(prefix):
        raise OptionError(f"the output prefix {prefix!r} lacks a name: try {os.path.join(prefix, 'merged')}")
    _check_free(prefix, force)
    parts = [Index(idx_path(found), mmap=False) for found in find_datasets(inputs, output=prefix)]
    if masks := find_masks(parts):
        _check_free(mask_prefix(prefix), force)
    with ExitStack() as stack:
        publish_tokens = _staged(parts, prefix, stack)
        if masks:
            publish_mask = _staged(masks, mask_prefix(prefix), stack)
            # The tokens' index commits both, so the old one must not see the new mask.
            remove_file(idx_path(prefix))
            publish_mask()
        publish_tokens()
    return prefix
