from functools import reduce

import faiss
import numpy as np
import pytest

from indexed.retro import index_kinds as kinds
from indexed.retro.index_recall import Nearest, recall, tune

VECTORS = np.random.default_rng(0).normal(size=(600, 8)).astype(np.float32)
STARTS = range(0, 600, 200)
FACTORIES = [
    *("Flat", "SQ8", "PQ4x4", "HNSW8", "NSG16", "IDMap,Flat", "PCA4,Flat", "IVF4,Flat", "IVF4,SQ8"),
    *("IVF4_HNSW8,Flat", "PCA4,IVF4_HNSW8,PQ2x4", "IVF4,PQ4x4fs", "IVF4,PQ4x4,RFlat", "IMI2x2,Flat"),
]


@pytest.fixture(autouse=True)
def one_thread():
    faiss.omp_set_num_threads(1)


def trained(factory):
    index = kinds.new_index(factory, 8)
    index.train(VECTORS)
    return index


@pytest.mark.parametrize("kept", [200, 150])
@pytest.mark.parametrize("factory", FACTORIES)
def test_adding_blocks_of_codes_equals_adding_the_vectors(factory, kept):
    ids = np.concatenate([np.arange(start, start + kept) for start in STARTS])
    empty, plain = trained(factory), trained(factory)
    blocks = [(start, kinds.encode(empty, VECTORS[start : start + kept])) for start in STARTS]
    ours = kinds.fill(empty, blocks, gaps=kept < 200)
    if factory.startswith("IDMap"):
        plain.add_with_ids(VECTORS[ids], np.arange(len(ids)))
    else:
        plain.add(VECTORS[ids])
    ours = faiss.deserialize_index(faiss.serialize_index(ours))
    for index in (ours, plain):
        kinds.set_effort(index, nprobe=65536, ef_search=600)
    assert ours.ntotal == len(ids)
    np.testing.assert_array_equal(ours.search(VECTORS[:20], 3)[1], ids[plain.search(VECTORS[:20], 3)[1]])


@pytest.mark.parametrize(
    ("factory", "fewest"),
    [("Flat", 1), ("IVF4,PQ4", 256), ("PQ4x4", 16), ("OPQ32_64,IVF65536_HNSW8,PQ32", 65536)],
)
def test_the_fewest_chunks_to_train_on(factory, fewest):
    assert kinds.fewest_to_train(factory) == fewest


def test_the_default_grows_with_the_data():
    chosen = [kinds.default_factory(chunks) for chunks in (100_000, 10**6, 10**9)]
    assert chosen == ["Flat", "IVF2048,SQ8", "IVF65536_HNSW32,SQ8"]


def test_recall_equals_a_count_by_brute_force_and_tuning_raises_it():
    index = trained("IVF64,Flat")
    index.add(VECTORS)
    own = np.arange(0, 600, 6)
    probes = VECTORS[own]
    exact = reduce(Nearest.joined, (Nearest.among(probes, VECTORS[s : s + 200], s) for s in STARTS))
    truth = ((probes[:, None] - VECTORS) ** 2).sum(2).argsort(1)[:, 1:11]
    found = index.search(probes, 11)[1]
    expected = sum(len(set(a) & set(b)) for a, b in zip(truth, found, strict=True)) / truth.size
    assert recall(index, probes, own, exact) == expected < 0.6
    nprobe, reached = tune(index, probes, own, exact, nprobe=None, ef_search=16)
    assert nprobe < 64
    assert reached > 0.9
