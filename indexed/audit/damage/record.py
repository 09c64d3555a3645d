"""A manifest that has been checked against itself, so that the files can be checked against it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from indexed.errors import FormatError
from indexed.format.manifest import Block, Manifest, Tables, read_manifest, read_tables
from indexed.format.paths import manifest_path

ID_DTYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")]
_CHECKSUM = re.compile("[0-9a-f]{16}")


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


@dataclass(frozen=True)
class Record:
    manifest: Manifest
    tables: Tables

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.manifest.dtype)

    @property
    def bin_size(self) -> int:
        return _size(self.tables.bin_blocks)

    @property
    def idx_size(self) -> int:
        """0 for a flat token file, which has no index."""
        return _size(self.tables.idx_blocks)

    @property
    def vocab_size(self) -> int | None:
        tokenizer = self.manifest.tokenizer
        # Megatron-DeepSpeed's type leaves its added tokens out of the count.
        return None if tokenizer.type == "HFTokenizer" else tokenizer.vocab_size

    @property
    def eod(self) -> int | None:
        """The id that ends every document with tokens, if one does."""
        eod = self.manifest.tokenizer.special_id("eod")
        return eod if self.manifest.options.get("append_eod") else None

    def fault(self) -> str | None:
        manifest = self.manifest
        if manifest.dtype not in ID_DTYPES:
            return f"{manifest.dtype!r:.40} is no dtype"
        width = self.dtype.itemsize
        if not all(
            0 <= (number or 0) < 2**63 for number in (self.vocab_size, manifest.tokenizer.special_id("eod"))
        ):
            return "its tokenizer's ids are out of range"
        for blocks, unit in ((self.tables.bin_blocks, width), (self.tables.idx_blocks, 1)):
            if any(size <= 0 or size % unit or not _CHECKSUM.fullmatch(xxh3) for size, xxh3 in blocks):
                return "a row of its checksums is malformed"
        if self.bin_size != manifest.totals.tokens * width:
            return "its checksums cover another number of tokens than it counts"
        return None


def read_record(prefix: str) -> Record | None:
    if (manifest := read_manifest(prefix)) is None:
        return None
    record = Record(manifest, read_tables(prefix))
    if fault := record.fault():
        raise FormatError(f"{manifest_path(prefix)} is damaged: {fault}")
    return record
