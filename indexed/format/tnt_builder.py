"""Writing TNTIDX, the format of Megatron's `lazy` and `cached` datasets. Its items may have any shape."""

import os
from array import array
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from indexed.errors import FormatError, OptionError
from indexed.format.append import append_tokens, megatron_dtype
from indexed.format.builder import builder_writer, on_host
from indexed.format.dtypes import MEGATRON_CODES, checked_cast, writable_dtype
from indexed.format.header import TNT_HEADER, TNT_MAGIC
from indexed.format.index import Index
from indexed.format.index_writer import checked_counts
from indexed.format.writer import DatasetFiles
from indexed.storage.atomic import StrPath
from indexed.storage.places import absolute
from indexed.storage.s3 import is_url


class TNTBuilder:
    """Nothing appears under the final names until `finalize`. The index is kept in memory until then."""

    def __init__(self, out_file: StrPath, dtype: DTypeLike = np.int32) -> None:
        if is_url(out_file):
            raise OptionError(f"the lazy and cached formats are written to local paths, not to {out_file}")
        self._dtype = writable_dtype(dtype)
        self.dtype, self.element_size = self._dtype.type, self._dtype.itemsize
        self._path = absolute(out_file)
        self._prefix = self._path.removesuffix(".bin")
        self._writer = builder_writer(self._prefix)
        try:
            self._staged = self._writer.stage(self._prefix, self._dtype)
            self._tokens = self._staged.tokens
        except BaseException:
            self._writer.close()
            raise
        self._shape_starts, self._starts, self._documents = (array("q", [0]) for _ in range(3))
        self._shapes = array("q")

    def add_item(self, tensor: ArrayLike) -> None:
        self._check_open()
        values = checked_cast(on_host(tensor), self._dtype)
        self._tokens.write(values.tobytes())
        self._starts.append(self._starts[-1] + values.size)
        self._shapes.extend(values.shape)
        self._shape_starts.append(len(self._shapes))

    def end_document(self) -> None:
        self._check_open()
        self._documents.append(len(self._shapes))  # The format counts dimensions here, not items.

    def add_doc(self, tensor: ArrayLike, sizes: ArrayLike) -> None:
        """Add flat tokens as sequences of these sizes, and end the document."""
        ids = checked_cast(on_host(tensor), self._dtype).ravel()
        edges = [0, *checked_counts(on_host(sizes), np.int64, "sequence length").cumsum().tolist()]
        if edges[-1] != ids.size:
            raise OptionError(f"the lengths add up to {edges[-1]}, but {ids.size} tokens were given")
        for start, stop in pairwise(edges):
            self.add_item(ids[start:stop])
        self.end_document()

    def merge_file_(self, another_file: StrPath) -> None:
        """Add a whole dataset, of either format."""
        self._check_open()
        part = Index(another_file)
        if megatron_dtype(part) != self._dtype:
            raise OptionError(
                f"{part.prefix} holds {part.token_type}, not {self._dtype}: pass that dtype to the builder"
            )
        lengths = part.sequence_lengths
        starts = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        if not np.array_equal(starts[:-1] * self.element_size, part.sequence_pointers):
            raise part.damaged("its pointers do not follow from its lengths")
        if part.header.is_tnt:
            shape_starts, shapes = part.column("shape_starts"), part.column("shapes")
        else:
            shape_starts, shapes = np.arange(len(part) + 1), lengths
        document_ends = shape_starts[part.document_indices[1:]] + len(self._shapes)
        part.warn_of_surplus()
        append_tokens(part, self._tokens)
        self._documents.extend(document_ends.tolist())
        self._shape_starts.extend((shape_starts[1:] + len(self._shapes)).tolist())
        self._starts.extend((starts[1:] + self._starts[-1]).tolist())
        self._shapes.extend(shapes.tolist())

    def finalize(self, index_file: StrPath) -> None:
        self._check_open()
        counts = (len(self._starts) - 1, len(self._shapes), len(self._documents))
        header = TNT_HEADER.pack(TNT_MAGIC, 1, MEGATRON_CODES[self._dtype], self.element_size, *counts)
        with self._writer:
            self._writer.rename(self._prefix, DatasetFiles(self._prefix, self._path, absolute(index_file)))
            self._tokens.close()
            if os.path.getsize(self._staged.bin_path) != self._starts[-1] * self.element_size:
                raise FormatError(f"an earlier write to {self._path} failed, so it cannot be finalized")
            with open(self._staged.idx_path, "wb") as file:
                file.writelines([header, self._shape_starts, self._starts, self._shapes, self._documents])
            self._writer.commit()

    def _check_open(self) -> None:
        if self._tokens.closed:
            raise OptionError(f"the builder of {self._path} was finalized: start a new one")
