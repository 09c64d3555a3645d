"""Small datasets for tests."""

import numpy as np

import indexed


def write_dataset(prefix, documents, dtype=np.uint16):
    """`documents` is a list of documents, each a list of sequences of ids. Returns the prefix."""
    with indexed.MMapIndexedDatasetBuilder(f"{prefix}.bin", dtype) as builder:
        for document in documents:
            for sequence in document:
                builder.add_item(sequence)
            builder.end_document()
    return str(prefix)
