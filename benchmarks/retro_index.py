"""Retro's embedder against sentence-transformers, and the recall of the default approximate index."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from sentence_transformers import SentenceTransformer

import indexed
from benchmarks.harness import Row, Setting, best_seconds, speedup
from indexed.retro import Project, build
from indexed.retro.chunks import ChunkTable
from indexed.retro.embedder import DEFAULT_MODEL, Encoder
from indexed.retro.index_kinds import approximate_factory

TIMED_CHUNKS = 384
# Short chunks, so that a CPU embeds enough of them for an index of hundreds of lists.
INDEXED_CHUNKS, CHUNK_LENGTH = 12_000, 16


def rows(setting: Setting) -> Iterator[Row]:
    folder, encoder = setting.scratch, Encoder(DEFAULT_MODEL)
    tokens = INDEXED_CHUNKS * CHUNK_LENGTH
    indexed.preprocess(setting.corpus, folder / "text", append_eod=True, max_tokens=tokens)
    prefix = folder / "text_text_document"

    project = Project(folder / "speed", prefix, seq_length=64, split="1")
    build(project, tasks="db-build")
    chunks = islice(ChunkTable(project).tokens(slice(None)), TIMED_CHUNKS)
    texts = [project.gpt.decode(chunk[chunk != project.eod].tolist()) for chunk in chunks]
    theirs = SentenceTransformer(DEFAULT_MODEL)
    if not np.allclose(theirs.encode(texts), encoder(texts), atol=1e-4):
        raise RuntimeError("the vectors differ from those of sentence-transformers")
    times = best_seconds(lambda: theirs.encode(texts), lambda: encoder(texts), rounds=setting.rounds)
    yield speedup(f"Embed {len(texts)} Retro chunks, against sentence-transformers", *times, at_least=1)

    known: dict[str, np.ndarray] = {}

    def embed_once(texts: list[str]) -> list[np.ndarray]:
        new = [text for text in dict.fromkeys(texts) if text not in known]
        known.update(zip(new, encoder(new), strict=True))
        return [known[text] for text in texts]

    project = Project(folder / "recall", prefix, seq_length=64, chunk_length=CHUNK_LENGTH, split="1")
    factory = approximate_factory(INDEXED_CHUNKS)
    report = build(project, tasks="db-build,index-build", embedder=embed_once, index_str=factory)
    job, recall = (
        f"Retro recall@10, {report['chunks']:,} chunks of {CHUNK_LENGTH} tokens",
        report["recall_at_10"],
    )
    yield Row(
        job, "exact search", f"{factory}, nprobe {report['nprobe']}", f"{recall:.3f}", "0.9", recall >= 0.9
    )
