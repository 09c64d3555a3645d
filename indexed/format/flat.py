"""Tokens end to end: a headerless file, or the rows of an .npy array."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from indexed.errors import FormatError, MissingFileError, OptionError
from indexed.format.manifest import Manifest, is_manifest, read_manifest
from indexed.format.paths import manifest_path
from indexed.storage.atomic import StrPath
from indexed.storage.source import open_source

BLOCK_TOKENS = 1 << 20


def flat_dtype(vocab_size: int) -> np.dtype:
    return np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.int32)


def flat_manifest(path: str) -> Manifest | None:
    """The manifest beside a headerless file, if it accounts for the file's size."""
    prefix = path.removesuffix(".bin")
    manifest = read_manifest(prefix) if is_manifest(manifest_path(prefix)) else None
    if manifest and manifest.totals.tokens * np.dtype(manifest.dtype).itemsize == os.path.getsize(path):
        return manifest
    return None


class FlatFile:
    """An array that numpy saved, or any other file as bare ids. `row_length` is set for an array of rows."""

    def __init__(self, path: StrPath, *, dtype: DTypeLike | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        if not os.path.isfile(self.path):
            raise MissingFileError(f"{self.path} is not a file: name a flat .bin or an .npy")
        self._source = open_source(self.path, retry=True)
        self.manifest: Manifest | None = None
        self.row_length: int | None = None
        self._offset = 0
        stored = self._recorded_dtype()
        # The name does not tell: dolma writes bare ids to files named .npy.
        if stored is None and self._has_npy_header():
            stored = self._read_npy_header()
        if dtype is not None and stored is not None and np.dtype(dtype) != stored:
            raise OptionError(f"{self.path} holds {stored}, not {np.dtype(dtype)}: leave the dtype out")
        if dtype is None and stored is None:
            raise OptionError(
                f"{self.path} has no header and no manifest that fits it: give its dtype, as in "
                "`dtype='uint16'`"
            )
        self.dtype = np.dtype(dtype) if stored is None else stored
        if self.dtype.kind not in "iu":
            raise FormatError(f"{self.path} holds {self.dtype}, but token ids are integers")
        self.token_count, odd = divmod(self._source.size - self._offset, self.dtype.itemsize)
        if odd:
            raise FormatError(f"{self.path} is cut short, or not {self.dtype}: {odd} byte(s) are left over")

    def read(self, start: int, count: int) -> np.ndarray:
        width = self.dtype.itemsize
        return self._source.read(self._offset + start * width, count * width).view(self.dtype)

    def blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.token_count, BLOCK_TOKENS):
            yield self.read(start, min(BLOCK_TOKENS, self.token_count - start))

    def _recorded_dtype(self) -> np.dtype | None:
        self.manifest = flat_manifest(self.path)
        return np.dtype(self.manifest.dtype) if self.manifest else None

    def _has_npy_header(self) -> bool:
        magic = np.lib.format.MAGIC_PREFIX
        return self._source.read(0, min(len(magic), self._source.size)).tobytes() == magic

    def _read_npy_header(self) -> np.dtype:
        try:
            array = np.lib.format.open_memmap(self.path, mode="r")
        except ValueError as error:
            raise FormatError(f"{self.path} is cut short, or no array of ids: {error}") from None
        if array.ndim not in (1, 2) or not array.flags.c_contiguous:
            raise FormatError(f"{self.path} must have one or two axes in C order; its shape is {array.shape}")
        self._offset = array.offset
        if surplus := self._source.size - array.offset - array.nbytes:
            raise FormatError(f"{self.path} has {surplus} bytes after its array")
        self.row_length = array.shape[1] if array.ndim == 2 else None
        return array.dtype
