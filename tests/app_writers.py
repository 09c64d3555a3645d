"""The curriculum's and Retro's writers, as tests/interruptions.py checks them."""

import json
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from indexed.curriculum import TrainingSamples, analyze
from indexed.curriculum.parts import Part
from indexed.executors.inline import InlineExecutor
from indexed.retro import Project, RetroDataset, build
from indexed.retro.index_kinds import load_faiss
from tests.datasets import write_dataset
from tests.interruptions import NEW, OLD, Writer, visible_files


@contextmanager
def without_workers():
    """All work happens in the calling thread, which is quicker, and lets the checker see every write."""
    with mock.patch("indexed.executors.choice.LocalExecutor", lambda workers: InlineExecutor()):
        yield


def embed(texts):
    return [np.random.default_rng(zlib.crc32(text.encode())).integers(0, 999, 4) for text in texts]


def prepare_tokens(inputs):
    for version in (OLD, NEW):
        write_dataset(inputs / str(version), np.random.default_rng(version).integers(97, 123, (12, 1, 16)))


def analyzer(metric, task):
    def write(inputs, output, version):
        samples = TrainingSamples(inputs / str(version), seq_length=8, split="1")
        analyze(samples, output, metrics=[metric], vocab_size=128, task=task, workers=1)

    return write


def prepare_parts(inputs):
    prepare_tokens(inputs)
    for version in (OLD, NEW):
        analyzer("total_vocab_freq", "map")(inputs, inputs / f"parts{version}", version)


def reduce(inputs, output, version):
    """Each version reads its own parts, which lie with the inputs."""
    prefix, parts = Part.prefix, inputs / f"parts{version}"
    with mock.patch.object(Part, "prefix", lambda part, _, metric: prefix(part, parts, metric)):
        analyzer("total_vocab_freq", "reduce")(inputs, output, version)


def build_retro(inputs, output, version):
    """The versions differ in their chunks, their index and the number of their blocks."""
    lengths = {"seq_length": 16, "chunk_length": [8, 16][version], "doc_block_size": [6, 12][version]}
    project = Project(output, inputs / "0", split="1", tokenizer="bytes", bert_tokenizer="bytes", **lengths)
    load_faiss().omp_set_num_threads(1)  # OpenMP's threads do not survive the checker's forks.
    with without_workers():
        build(project, embedder=embed)


def read_retro(output):
    """The neighbours of earlier builds stay, so only those that config.json names count."""
    files = visible_files(output)
    if "config.json" not in files:
        return {name: content for name, content in files.items() if not name.startswith("query/")}
    own = f"query/{json.loads(files['config.json'])['retro_neighbor_dirs']['train']}/"
    files = {name: each for name, each in files.items() if name.startswith(own) or "query/" not in name}
    # A config.json is proof of all the rest, so its content here stands for all that a reader gets.
    item = RetroDataset(output)[0]["neighbor_tokens"].tolist()
    return files | {"config.json": (dict(files), item)}


def read_analysis(output):
    """An index is proof of its tokens and of its stamp."""
    files = visible_files(output)
    stamps = {Path(name).parent: content for name, content in files.items() if name.endswith(".stamp")}
    return files | {name: (files[name], stamps.get(Path(name).parent)) for name in files if ".idx" in name}


APP_WRITERS = {
    "analyze": Writer(analyzer("vocab_rarity", None), prepare_tokens, read_analysis, every=17),
    "analyze's map": Writer(analyzer("total_vocab_freq", "map"), prepare_tokens, read_analysis, every=5),
    "analyze's reduce": Writer(reduce, prepare_parts, read_analysis, every=5),
    "Retro": Writer(build_retro, prepare_tokens, read_retro, proofs=("config.json",), every=29),
}
