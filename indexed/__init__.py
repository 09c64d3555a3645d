"""Megatron's .bin/.idx files and samples: the same bytes, in pure Python, many times faster."""

from indexed.errors import IndexedError
from indexed.format.builder import MMapIndexedDatasetBuilder
from indexed.format.convert import convert
from indexed.format.merge import merge
from indexed.format.reader import MMapIndexedDataset
from indexed.noise.spans import random_spans_noise_mask
from indexed.pipeline.preprocess import preprocess
from indexed.samples.bert import BERTDataset
from indexed.samples.blended import BlendedDataset
from indexed.samples.flat import FlatDataset
from indexed.samples.gpt import GPTDataset
from indexed.samples.packed import PackedDataset
from indexed.samples.sampler import PretrainingSampler
from indexed.samples.span_corruption import SpanCorruptionDataset
from indexed.samples.splits import build_splits
from indexed.samples.t5 import T5Dataset
from indexed.text.tokenizer import load_tokenizer
from indexed.version import __version__

__all__ = [
    "BERTDataset",
    "BlendedDataset",
    "FlatDataset",
    "GPTDataset",
    "IndexedError",
    "MMapIndexedDataset",
    "MMapIndexedDatasetBuilder",
    "PackedDataset",
    "PretrainingSampler",
    "SpanCorruptionDataset",
    "T5Dataset",
    "__version__",
    "build_splits",
    "convert",
    "load_tokenizer",
    "merge",
    "preprocess",
    "random_spans_noise_mask",
]
