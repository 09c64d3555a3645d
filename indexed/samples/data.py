"""The `data` argument of every sample dataset: opening it, and knowing it by its content."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from indexed.errors import FormatError, IndexedWarning, OptionError
from indexed.format.discovery import find_datasets
from indexed.format.manifest import manifest_of
from indexed.format.paths import dataset_prefix
from indexed.format.reader import MMapIndexedDataset
from indexed.format.sharded import ShardedDataset
from indexed.format.shards import check_complete
from indexed.storage.array_cache import Arrays, CachedArrays, cache_folders
from indexed.storage.atomic import StrPath
from indexed.storage.s3_source import S3Object
from indexed.storage.source import ByteSource
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.recorded import contradicts
from indexed.tokenizer_identity import MadeWith, TokenizerIdentity, tokenizer_mismatch

Data = MMapIndexedDataset | ShardedDataset
DataLike = Data | StrPath | Sequence[StrPath]

_READ_BYTES = 1 << 20
# A smaller index is hashed faster than its digest is looked up.
_REMEMBER_FROM_BYTES = 1 << 22
# A file this young might be rewritten within one tick of its file system's clock.
_SETTLED_SECONDS = 2.0

_digests: WeakKeyDictionary[ByteSource, str] = WeakKeyDictionary()


def open_data(data: DataLike, *, mmap: bool = True) -> Data:
    """A dataset as it is, or the one at a prefix. A folder, glob or list is read as if merged."""
    if isinstance(data, MMapIndexedDataset | ShardedDataset):
        found = data
    else:
        prefixes, names = find_datasets(data), [data] if isinstance(data, str | os.PathLike) else data
        if len(prefixes) == 1 and prefixes[0] not in map(dataset_prefix, names):
            check_complete(prefixes)  # A folder or glob stands for all the shards.
        shards = [MMapIndexedDataset(f"{prefix}.idx", mmap=mmap) for prefix in prefixes]
        found = shards[0] if len(shards) == 1 else ShardedDataset(shards)
    if found.dtype.kind not in "iu":
        raise OptionError(f"{found.path_prefix} holds {found.dtype}, not token ids")
    return found


def shards_of(data: Data) -> list[MMapIndexedDataset]:
    return data.shards if isinstance(data, ShardedDataset) else [data]


def sequence_edges(data: Data) -> np.ndarray:
    """How many tokens come before each sequence, and then their total."""
    return np.concatenate([[0], np.cumsum(data.sequence_lengths, dtype=np.int64)])


def document_edges(data: Data) -> np.ndarray:
    return sequence_edges(data)[data.document_indices]


def recorded_tokenizer(data: Data) -> TokenizerIdentity:
    """What the manifest says of the tokenizer. No field is known if there is none."""
    manifest = manifest_of(shards_of(data)[0].index)
    return manifest.tokenizer if manifest else TokenizerIdentity()


def _known_tokenizer(data: Data) -> TokenizerIdentity:
    with suppress(FormatError):  # Training needs no manifest, so a damaged one must not stop it.
        return recorded_tokenizer(data)
    return TokenizerIdentity()


def checked_tokenizer(tokenizer: Tokenizer, data: Data) -> Tokenizer:
    """`tokenizer`, after a warning if the data was made with another."""
    if contradicts(tokenizer, recorded := _known_tokenizer(data)):
        message = f"{data.path_prefix} was made with {recorded}, but {tokenizer.describe()} was given"
        warnings.warn(message, IndexedWarning, stacklevel=3)
    return tokenizer


def warn_of_mixed_tokenizers(datasets: Iterable[Data]) -> None:
    if mismatch := tokenizer_mismatch(
        MadeWith(data.path_prefix, _known_tokenizer(data)) for data in datasets
    ):
        warnings.warn(mismatch, IndexedWarning, stacklevel=4)


def _hash(source: ByteSource) -> Arrays:
    digest = xxhash.xxh3_128()
    for offset in range(0, source.size, _READ_BYTES):
        digest.update(source.read(offset, min(_READ_BYTES, source.size - offset)).data)
    source.release()
    return {"digest": np.frombuffer(digest.digest(), np.uint8)}


def _file_digest(source: ByteSource, folders: list[Path]) -> str:
    if source not in _digests and isinstance(source, S3Object):
        source.mapped()  # Hashing then reads the local copy.
        kept = CachedArrays("digest", source.version, partial(_hash, source), folders, mmap=False)
        _digests[source] = kept["digest"].tobytes().hex()
    if source not in _digests:
        status = os.stat(source.path)
        source.check_unchanged()
        if source.size < _REMEMBER_FROM_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
            arrays = _hash(source)
        else:
            # The change time catches a copy that kept another file's size and modification time.
            version = [os.path.realpath(source.path), source.size, status.st_mtime_ns, status.st_ctime_ns]
            arrays = CachedArrays("digest", version, partial(_hash, source), folders, mmap=False).arrays
        _digests[source] = arrays["digest"].tobytes().hex()
    return _digests[source]


def array_digest(array: np.ndarray) -> str:
    return f"{array.dtype.str}:{xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data)}"


def cached_indices(
    kind: str, data: Data, options: Any, build: Callable[[], Arrays], cache_dir: StrPath | None
) -> CachedArrays:
    """`build()`, which must depend on nothing but the index of `data` and `options`, as JSON."""
    folders = cache_folders(cache_dir, data.path_prefix)
    content = [_file_digest(shard.index.idx, folders) for shard in shards_of(data)]
    for shard in shards_of(data):
        if shard.chosen_documents is not None:
            content.append(array_digest(shard.chosen_documents))
    return CachedArrays(kind, [content, options], build, folders, mmap=shards_of(data)[0].index.maps_columns)
