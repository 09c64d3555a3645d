"""Datasets written by hand in each dialect, and by megatron-core."""

import struct
from itertools import accumulate
from pathlib import Path

import numpy as np

from indexed.format.builder import MMapIndexedDatasetBuilder

SEQUENCES = [[], [1, 2, 3], [4], [], [60000, 6]]


def longs(values):
    return np.array(list(values), "<i8").tobytes()


def write_mmap(prefix, sequences=SEQUENCES, *, dtype="u2", code=8, doc_idx="each", surplus=b""):
    """`doc_idx=None` gives fairseq's layout."""
    sizes = [len(sequence) for sequence in sequences]
    doc_idx = range(len(sizes) + 1) if doc_idx == "each" else doc_idx
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(sizes))
    index += b"" if doc_idx is None else longs([len(doc_idx)])
    index += np.array(sizes, "<i4").tobytes()
    index += longs(np.dtype(dtype).itemsize * sum(sizes[:at]) for at in range(len(sizes)))
    index += longs(doc_idx or [])
    return write_pair(prefix, index, b"".join(np.array(s, dtype).tobytes() for s in sequences) + surplus)


def write_tnt(prefix, items=SEQUENCES, *, doc_idx, dtype="i4", code=4):
    """`doc_idx=None` gives fairseq's layout, which stores id + 1."""
    arrays = [np.array(item, dtype) + (doc_idx is None) for item in items]
    shapes = [size for array in arrays for size in array.shape]
    index = b"TNTIDX\0\0" + longs([1, code, np.dtype(dtype).itemsize, len(arrays), len(shapes)])
    index += b"" if doc_idx is None else longs([len(doc_idx)])
    index += longs(accumulate((array.ndim for array in arrays), initial=0))
    index += longs(accumulate((array.size for array in arrays), initial=0))
    return write_pair(prefix, index + longs(shapes) + longs(doc_idx or []), b"".join(map(bytes, arrays)))


def write_pair(prefix, index, tokens):
    Path(f"{prefix}.idx").write_bytes(index)
    Path(f"{prefix}.bin").write_bytes(tokens)
    return str(prefix)


def contents(prefix):
    return Path(f"{prefix}.idx").read_bytes(), Path(f"{prefix}.bin").read_bytes()


def patch_index(prefix, offset, value, form="<q"):
    with open(f"{prefix}.idx", "r+b") as file:
        file.seek(offset)
        file.write(struct.pack(form, value))


def build(prefix, documents, dtype=np.uint16, multimodal=False, *, builder_class=MMapIndexedDatasetBuilder):
    """Each sequence's mode is its length."""
    import torch

    builder = builder_class(f"{prefix}.bin", dtype, multimodal)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence, dtype=torch.int64), len(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def build_with_megatron(*arguments):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    return build(*arguments, builder_class=IndexedDatasetBuilder)


def as_lists(sequences):
    return [sequence.tolist() for sequence in sequences]
