"""Retro's db-build against megatron-core 0.15.3, both in one process and with the same tokenizers."""

import shutil
from collections.abc import Iterator

import numpy as np

import indexed
from benchmarks.harness import Row, Setting, best_seconds, speedup
from indexed.retro import Project
from indexed.retro.chunks import ChunkTable
from indexed.retro.db import build_db, db_changes
from indexed.retro.publishing import publish
from tests import models, retro_oracle


def rows(setting: Setting, tokens: int = 12_000_000) -> Iterator[Row]:
    gpt, bert, scratch = models.folder(models.GPT2), models.folder(models.BERT), setting.scratch
    indexed.preprocess(setting.corpus, scratch / "real", tokenizer=gpt, append_eod=True, max_tokens=tokens)
    prefix, folder = scratch / "real_text_document", scratch / "project"

    def build() -> ChunkTable:
        shutil.rmtree(folder, ignore_errors=True)
        project = Project(folder, prefix, seq_length=2048, split="1", bert_tokenizer=bert)
        publish(project, db_changes(project, build_db(project) or []))
        return ChunkTable(project)

    chunks = build().rows[:, 1:].copy()  # Fills the cache, as any first run does.
    (ours,) = best_seconds(build, rounds=setting.rounds)
    job = {"prefix": prefix, "rounds": 1, "output": scratch / "chunks.npy"}
    baseline = retro_oracle.ask(scratch, gpt, bert, timed_chunks=job)["timed_chunks"]
    if not np.array_equal(np.load(job["output"]), chunks):
        raise RuntimeError("the chunks differ from megatron-core's")
    title = f"Retro db-build of {len(chunks):,} chunks, against `build_partial_db` alone"
    yield speedup(title, baseline, ours, at_least=10)
