"""The files that belong with a dataset's .bin and .idx: its manifest and loss mask, and its sources."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress

from indexed.errors import FormatError, IndexedWarning, MissingFileError
from indexed.format.discovery import find_remains
from indexed.format.index import Index
from indexed.format.manifest import Manifest, manifest_of, read_manifest
from indexed.format.masks import find_mask, mask_prefix
from indexed.format.paths import MASK_SUFFIX
from indexed.format.writer import DatasetFiles

_TOKENIZER_ENDINGS = (".json", ".txt", ".model", ".jinja", ".py")


def holds_ids(index: Index) -> bool:
    """Whether the values are token ids. A loss mask's are not, though its manifest names a tokenizer."""
    return index.token_type.kind in "iu" and not index.prefix.endswith(MASK_SUFFIX)


def manifest_and_mask(index: Index) -> tuple[Manifest | None, Index | None]:
    """Either is None, after a warning, if it is damaged. That must not keep anyone from the tokens."""
    manifest = mask = None
    try:
        manifest = manifest_of(index)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", IndexedWarning)  # It would tell of a stale manifest again.
            mask = find_mask(index)
    except (FormatError, MissingFileError) as error:
        warnings.warn(str(error), IndexedWarning, stacklevel=2)
    return manifest, mask


def files_of(prefix: str) -> list[str]:
    """The name of every file that a dataset and its loss mask can have."""
    datasets = map(DatasetFiles.indexed, (prefix, mask_prefix(prefix)))
    return [path for files in datasets for path in (*files.data, *files.records)]


def tokenizer_files(names: Iterable[object]) -> Iterator[str]:
    """The files that a tokenizer may be loaded from, given the values of its arguments."""
    for name in names:
        if isinstance(name, str) and os.path.isdir(name):
            entries = (entry for entry in os.listdir(name) if entry.endswith(_TOKENIZER_ENDINGS))
            yield from (os.path.join(name, entry) for entry in entries)
        elif isinstance(name, str):
            yield name


def files_behind(names: Iterable[str]) -> Iterator[str]:
    """The files of these prefixes, folders or globs, and the text and tokenizer that they were made from.

    A dataset that is missing or damaged is passed over, since the command that reads it reports that.
    """
    for name in names:
        with suppress(MissingFileError):
            for prefix in find_remains(name):
                yield from files_of(prefix)
                with suppress(FormatError):
                    if manifest := read_manifest(prefix):
                        yield from (source.path for source in manifest.inputs)
                        yield from tokenizer_files((manifest.tokenizer.arguments or {}).values())
