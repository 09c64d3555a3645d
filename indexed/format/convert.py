"""Between indexed datasets, flat files and npy builds, a block of tokens at a time."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from indexed.errors import IndexedWarning, InputError, OptionError
from indexed.format import npy, paths
from indexed.format.dtypes import MEGATRON_CODES, checked_cast, token_dtype
from indexed.format.flat import BLOCK_TOKENS, FlatFile, check_flat_target, flat_dtype
from indexed.format.index import Index
from indexed.format.index_writer import BLOCK_ITEMS, IndexSpool
from indexed.format.manifest import Manifest, Tables, Totals, file_blocks, manifest_of, write_manifest
from indexed.format.merge import merge
from indexed.storage.atomic import StrPath, check_local, publish_together, staging_folder, sync
from indexed.tokenizer_identity import TokenizerIdentity

FORMATS = ("indexed", "flat", "npy")


@dataclass(kw_only=True)
class _Tokens:
    """A source, whatever its format, and what is recorded about it."""

    name: str
    stream: npy.Stream
    dtype: np.dtype
    manifest: Manifest | None
    origin: npy.Origin | None = None
    row_length: int | None = None
    is_indexed: bool = False
    tokenizer: TokenizerIdentity = field(init=False)

    def __post_init__(self) -> None:
        self.tokenizer = self.manifest.tokenizer if self.manifest else TokenizerIdentity()
        if self.origin:
            self.tokenizer = TokenizerIdentity(
                vocab_size=self.origin.vocab, revision=self.origin.tokenizer_revision
            )

    @property
    def has_eods(self) -> bool:
        return not self.manifest or self.manifest.options.get("append_eod", True)


def _runs(index: Index) -> Iterator[tuple[int, int]]:
    """Where each stretch of adjoining sequences starts and ends, in tokens. An index may leave gaps."""
    for first in range(0, len(index), BLOCK_ITEMS):
        lengths, pointers = index.extents(first, min(first + BLOCK_ITEMS, len(index)))
        starts = pointers // index.token_type.itemsize
        ends = starts + lengths
        if lengths.min() < 0 or starts.min() < 0:
            raise index.damaged("a sequence's length or pointer is negative")
        apart = starts[1:] != ends[:-1]
        yield from zip(starts[np.r_[True, apart]].tolist(), ends[np.r_[apart, True]].tolist(), strict=True)


def _open(path: str, dtype: DTypeLike | None) -> _Tokens:
    check_local(path)
    if os.path.isfile(paths.idx_path(paths.dataset_prefix(path))):
        index = Index(path, mmap=False, dtype=dtype)
        index.warn_of_surplus()
        blocks = (
            index.read_tokens(at, min(BLOCK_TOKENS, end - at))
            for start, end in _runs(index)
            for at in range(start, end, BLOCK_TOKENS)
        )
        stream = npy.Stream(blocks, sum(end - start for start, end in _runs(index)))
        return _Tokens(
            name=path, stream=stream, dtype=index.token_type, manifest=manifest_of(index), is_indexed=True
        )
    file = FlatFile(os.path.join(path, "train.npy") if os.path.isdir(path) else path, dtype=dtype)
    folder, name = os.path.split(file.path)
    return _Tokens(
        name=file.path,
        stream=npy.Stream(file.blocks(), file.token_count),
        dtype=file.dtype,
        manifest=file.manifest,
        origin=npy.read_origin(folder) if name in npy.FILES else None,
        row_length=file.row_length,
    )


def _within(stream: npy.Stream, vocab_size: int) -> npy.Stream:
    def checked(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            if (outside := block[(block < 0) | (block >= vocab_size)]).size:
                raise InputError(f"token id {outside[0]} lies outside --vocab-size {vocab_size}")
            yield block

    return npy.Stream(checked(stream.blocks), stream.tokens)


def _to_indexed(source: _Tokens, prefix: str, eod: int | None) -> None:
    if eod is None and source.has_eods:
        eod = source.tokenizer.special_id("eod")
    if eod is None:
        raise OptionError(f"give --eod: the id that ends each document in {source.name}")
    dtype = source.dtype if source.dtype in MEGATRON_CODES else np.dtype(np.int32)
    if vocab_size := source.tokenizer.vocab_size:
        dtype = token_dtype(vocab_size)
    with staging_folder(prefix) as scratch:
        tokens, index, spool = Path(scratch, "tokens"), Path(scratch, "index"), IndexSpool(Path(scratch))
        try:
            done = ended = 0
            with open(tokens, "wb") as file:
                for block in source.stream.blocks:
                    file.write(checked_cast(block, dtype).data)
                    ends = np.r_[ended, done + 1 + np.flatnonzero(block == eod)]
                    spool.add(np.diff(ends), np.ones(ends.size - 1, np.int64))
                    done, ended = done + block.size, int(ends[-1])
            if not ended:
                raise InputError(f"{source.name} never holds id {eod}: check --eod and --dtype")
            if done > ended:
                spool.add(np.array([done - ended]), np.ones(1, np.int64))
            spool.write_index(index, dtype)
        finally:
            spool.close()
        paths.publish_dataset(prefix, staged_bin=tokens, staged_idx=index)


def _to_flat(source: _Tokens, path: str) -> None:
    vocab_size = source.tokenizer.vocab_size
    dtype = flat_dtype(vocab_size) if vocab_size else np.dtype(source.dtype.name)
    manifest = Manifest(
        dtype=dtype.name,
        tokenizer=source.tokenizer,
        engine={},
        options={"output_format": "flat", "append_eod": source.has_eods},
        totals=Totals(tokens=source.stream.tokens),
        inputs=source.manifest.inputs if source.manifest else [],
    )
    with staging_folder(path) as scratch:
        tokens, record = Path(scratch, "tokens"), Path(scratch, "manifest")
        with open(tokens, "wb") as file:
            file.writelines(checked_cast(block, dtype).data for block in source.stream.blocks)
        with open(record, "wb") as file:
            write_manifest(file, manifest, Tables((), (), file_blocks(tokens), ()))
        sync(tokens)
        sync(record)
        publish_together({record: paths.manifest_path(path.removesuffix(".bin"))}, commits={tokens: path})


def _to_npy(source: _Tokens, val: _Tokens | None, folder: str, cut: npy.Cut) -> None:
    if not (vocab_size := source.tokenizer.vocab_size):
        raise OptionError(f"give --vocab-size for meta.json: nothing records it for {source.name}")
    if val and source.tokenizer.differs_from(val.tokenizer):
        raise OptionError(f"{source.name} and {val.name} were made with different tokenizers")
    origin = npy.Origin(
        vocab=vocab_size,
        dataset=source.origin.dataset if source.origin else source.name,
        dataset_revision=source.origin.dataset_revision if source.origin else None,
        tokenizer_revision=source.tokenizer.revision or None,
    )
    with staging_folder(os.path.join(folder, "build")) as scratch:
        held = val.stream if val and val.stream.tokens else None
        dtype = flat_dtype(vocab_size)
        npy.stage_build(Path(scratch), source.stream, held, cut=cut, dtype=dtype, origin=origin)
        npy.publish_build(Path(scratch), folder)


def _targets(destination: str, to: str) -> list[str]:
    check_local(destination)
    if to == "npy":
        return npy.build_files(destination)
    if destination.endswith(os.sep) or (to == "flat" and os.path.isdir(destination)):
        raise OptionError(f"{destination} is a folder: add a name for the {to} output")
    if to == "indexed":
        return [paths.bin_path(destination), paths.idx_path(destination)]
    if destination.endswith((".npy", ".idx", ".manifest")):
        raise OptionError(f"{destination} would be taken for another format: end its name in .bin")
    check_flat_target(destination.removesuffix(".bin"))
    return [destination, paths.manifest_path(destination.removesuffix(".bin"))]


def convert(
    source: StrPath,
    destination: StrPath,
    *,
    to: str,
    eod: int | None = None,
    dtype: DTypeLike | None = None,
    vocab_size: int | None = None,
    seq_length: int | None = None,
    val_input: StrPath | None = None,
    val_fraction: float | None = None,
    force: bool = False,
) -> list[str]:
    """Write the same ids in another format, and give the files' names. See `indexed convert --help`."""
    source, destination = os.path.expanduser(source), os.path.expanduser(destination)
    if to not in FORMATS:
        raise OptionError(f"--to must be one of {', '.join(FORMATS)}, not {to!r}")
    if to != "npy" and (seq_length, val_input, val_fraction) != (None, None, None):
        raise OptionError("--seq-length, --val-input and --val-fraction go with --to npy")
    if val_input is not None and val_fraction is not None:
        raise OptionError("give --val-input or --val-fraction, not both")
    if vocab_size is not None and vocab_size < 1:
        raise OptionError(f"--vocab-size must be at least 1, not {vocab_size}")
    if to == "indexed":
        destination = paths.dataset_prefix(destination)
    files = _targets(destination, to)
    if not force:
        npy.refuse_existing(files)
    tokens = _open(source, dtype)
    if to == "npy" and tokens.origin and os.path.isdir(source) and val_fraction is None:
        val_input = val_input or os.path.join(source, "val.npy")
    val = None if val_input is None else _open(os.path.expanduser(val_input), dtype)
    if vocab_size:
        for each in filter(None, (tokens, val)):
            each.stream = _within(each.stream, vocab_size)
            each.tokenizer = msgspec.structs.replace(each.tokenizer, vocab_size=vocab_size)
    if to != "indexed" and tokens.is_indexed and not tokens.has_eods:
        message = f"{source} was made without --append-eod, so nothing will mark where its documents end"
        warnings.warn(message, IndexedWarning, stacklevel=2)
    if to == "npy":
        length = tokens.row_length if seq_length is None else seq_length
        _to_npy(tokens, val, destination, npy.Cut(length or 0, val_fraction=val_fraction))
    elif to == "flat":
        _to_flat(tokens, destination)
    elif tokens.is_indexed and eod is None:
        merge([source], destination, force=force)
    else:
        _to_indexed(tokens, destination, eod)
    return files
