"""Megatron's .bin/.idx files and samples: the same bytes, in pure Python, many times faster."""

from indexed.errors import IndexedError
from indexed.format.builder import MMapIndexedDatasetBuilder
from indexed.format.merge import merge
from indexed.format.reader import MMapIndexedDataset
from indexed.pipeline.preprocess import preprocess
from indexed.text.tokenizer import load_tokenizer
from indexed.version import __version__

__all__ = [
    "IndexedError",
    "MMapIndexedDataset",
    "MMapIndexedDatasetBuilder",
    "__version__",
    "load_tokenizer",
    "merge",
    "preprocess",
]
