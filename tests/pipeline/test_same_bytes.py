"""The pipeline against a document-at-a-time loop into megatron-core's builder."""

import gzip
import json
import random
from pydoc_data.topics import topics

import nltk
import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from transformers import AutoTokenizer

import indexed
from indexed.errors import IndexedWarning
from indexed.format.manifest import read_manifest
from tests import models
from tests.commands import pair_bytes, write_jsonl
from tests.punkt import write_punkt_data

ODD = [
    "",
    " ",
    "\n\n",
    "<|endoftext|> [MASK] </s>",
    "naïve 日本語 🫨 e\u0301\u0301",
    "\x00\u2028\x85",
    "a" * 900,
]


def texts(seed, count=60):
    rng, prose = random.Random(seed), "".join(topics.values())
    starts = (rng.randrange(len(prose)) for _ in range(count))
    return [rng.choice(ODD) if rng.random() < 0.25 else prose[at : at + rng.randrange(700)] for at in starts]


def expected_bytes(prefix, documents, encode, eod):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    for document in documents:
        rows = [ids for ids in map(encode, [document] if isinstance(document, str) else document) if ids]
        if rows and eod is not None:
            rows[-1] = [*rows[-1], eod]
        for row in rows:
            builder.add_item(torch.tensor(row))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return pair_bytes(prefix)


@pytest.mark.parametrize(
    ("model", "engine", "workers", "append_eod"),
    [
        (models.GPT2, "auto", 2, True),
        (models.GPT2, "reference", 1, False),
        (models.BERT, "auto", 2, False),
        (models.T5, "auto", 2, False),
    ],
)
def test_documents_and_lists_of_sentences(tmp_path, small_units, model, engine, workers, append_eod):
    plain, lists = texts(0), [texts(seed, seed % 4) for seed in range(60)]
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in zip(plain, lists, strict=True)))
    reference = AutoTokenizer.from_pretrained(models.folder(model))
    eod = reference.eos_token_id if append_eod else None

    summary = indexed.preprocess(
        path,
        tmp_path / "o",
        tokenizer=models.folder(model),
        json_keys=["a", "b"],
        append_eod=append_eod,
        engine=engine,
        workers=workers,
    )

    for key, documents in (("a", plain), ("b", lists)):
        assert pair_bytes(tmp_path / f"o_{key}_document") == expected_bytes(
            tmp_path / key, documents, reference.encode, eod
        )
    if model != models.T5:
        assert summary.engine.startswith("reference") == (engine == "reference")
    theirs = IndexedDataset(str(tmp_path / "o_b_document"))
    totals = read_manifest(tmp_path / "o_b_document").totals
    assert (totals.documents, totals.sequences, totals.tokens) == (
        60,
        len(theirs),
        theirs.sequence_lengths.sum(),
    )
    assert totals.empty_documents == (np.diff(theirs.document_indices) == 0).sum()


def test_sentences_come_from_one_run(tmp_path, small_units, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(write_punkt_data(tmp_path / "nltk"))])
    documents = texts(1)
    source = write_jsonl(tmp_path / "a.jsonl", documents)

    indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", split_sentences=True, append_eod=True)

    sentences = map(nltk.tokenize.PunktTokenizer("english").tokenize, documents)
    eod = indexed.load_tokenizer("bytes").eod
    expected = expected_bytes(tmp_path / "e", sentences, lambda text: list(text.encode()), eod)
    assert pair_bytes(tmp_path / "o_text_sentence") == expected


def test_many_shards_give_the_bytes_of_one_file_and_of_a_merge(tmp_path, small_units):
    documents = texts(2)
    indexed.preprocess(write_jsonl(tmp_path / "all.jsonl", documents), tmp_path / "all", tokenizer="bytes")
    for number in range(3):
        shard = write_jsonl(tmp_path / f"in/{number}.json.gz", documents[20 * number : 20 * number + 20])
        shard.write_bytes(gzip.compress(shard.read_bytes()))
        indexed.preprocess(shard, tmp_path / f"parts/{number}", tokenizer="bytes")

    indexed.preprocess(tmp_path / "in", tmp_path / "shards", tokenizer="bytes", workers=2)
    indexed.merge(tmp_path / "parts", tmp_path / "merged")

    expected = pair_bytes(tmp_path / "all_text_document")
    assert pair_bytes(tmp_path / "shards_text_document") == pair_bytes(tmp_path / "merged") == expected


def test_a_doubled_end_token_is_kept_with_a_warning(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["Hello"])
    with pytest.warns(IndexedWarning, match="doubles"):
        indexed.preprocess(source, tmp_path / "o", tokenizer=models.folder(models.T5), append_eod=True)
    assert indexed.MMapIndexedDataset(tmp_path / "o_text_document")[0].tolist() == [8774, 1, 1]
