"""Choosing a faiss index, and treating all kinds alike."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from indexed.errors import MissingDependencyError, OptionError

EXACT = "Flat"
# Up to here, exact search costs less than the embedding.
EXACT_UP_TO = 100_000
_GRAPH_FROM_LISTS = 65_536
# Below 39 points for each centroid, faiss finds the clustering unreliable.
_POINTS_PER_CENTROID = 40
_FEWEST_TRAINING_POINTS = 2_000
_CODED = ("IndexIVFFlat", "IndexIVFPQ", "IndexIVFScalarQuantizer")


def load_faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise MissingDependencyError.of("faiss-cpu", "A Retro index") from None
    return faiss


def reason(error: RuntimeError) -> str:
    """A faiss error without the C++ location."""
    return re.split(r":\d+: ", str(error))[-1].strip()


def approximate_factory(chunks: int) -> str:
    lists = 2 ** round(math.log2(2 * math.sqrt(chunks)))
    return f"IVF{lists}{'_HNSW32' if lists >= _GRAPH_FROM_LISTS else ''},SQ8"


def default_factory(chunks: int) -> str:
    return EXACT if chunks <= EXACT_UP_TO else approximate_factory(chunks)


def fewest_to_train(factory: str) -> int:
    """The size of the largest clustering that a factory string asks for."""
    lists = [int(count) for count in re.findall(r"IVF(\d+)", factory)]
    codebooks = re.findall(r"(?:PQ|RQ|LSQ|IMI)\d+(?:x(\d+))?", factory)
    return max([1, *lists, *(2 ** min(int(bits or 8), 62) for bits in codebooks)])


def default_training_size(factory: str, chunks: int) -> int:
    return min(chunks, max(_FEWEST_TRAINING_POINTS, _POINTS_PER_CENTROID * fewest_to_train(factory)))


def new_index(factory: str, width: int) -> Any:
    try:
        return load_faiss().index_factory(width, factory)
    except RuntimeError as error:
        raise OptionError(
            f"`index_str`: {factory!r} is no faiss index for vectors of width {width}: {reason(error)}"
        ) from None


def _core(index: Any) -> Any:
    faiss = load_faiss()
    return faiss.downcast_index(index.index) if isinstance(index, faiss.IndexPreTransform) else index


def encode(index: Any, vectors: np.ndarray) -> np.ndarray:
    """Codes for `fill`. Where faiss cannot add a kind's codes, they are the vectors' own bytes."""
    return index.sa_encode(vectors) if type(_core(index)).__name__ in _CODED else vectors.view(np.uint8)


def fill(index: Any, blocks: Iterable[tuple[int, np.ndarray]], *, gaps: bool) -> Any:
    """Add each block's codes, with ids from its start. Gives the index to use."""
    faiss, core = load_faiss(), _core(index)
    coded = type(core).__name__ in _CODED
    if gaps and not coded and not isinstance(index, faiss.IndexIDMap):
        index = faiss.IndexIDMap(index)
    parts: Iterable[Any] = ((np.arange(start, start + len(codes)), codes) for start, codes in blocks)
    if isinstance(core, faiss.IndexNSG | faiss.IndexNNDescent):  # These graphs are built in one go.
        parts = [map(np.concatenate, zip(*parts, strict=True))]
    for ids, codes in parts:
        if coded:
            core.add_sa_codes(codes, ids)
            index.ntotal = core.ntotal
        elif isinstance(index, faiss.IndexIDMap):
            index.add_with_ids(codes.view(np.float32), ids)
        else:
            index.add(codes.view(np.float32))
    return index


def list_count(index: Any) -> int:
    """0 for an index without inverted lists."""
    inverted = load_faiss().try_extract_index_ivf(index)
    return 0 if inverted is None else inverted.nlist


def set_effort(index: Any, *, nprobe: int, ef_search: int) -> None:
    """Each setting goes to the parts of the index that have it."""
    space = load_faiss().ParameterSpace()
    nprobe = min(nprobe, list_count(index))
    for name, value in (("nprobe", nprobe), ("efSearch", ef_search), ("quantizer_efSearch", ef_search)):
        with suppress(RuntimeError):
            space.set_index_parameter(index, name, value)
