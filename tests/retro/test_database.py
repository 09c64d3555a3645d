import json
import pickle
import random
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import indexed
from indexed.errors import FormatError, MissingFileError, OptionError, TokenizerError
from indexed.executors.local import LocalExecutor
from indexed.format.shards import Shard
from indexed.retro import Project, RetroDataset, db
from indexed.retro.chunks import ChunkTable
from indexed.retro.db import db_changes, merge_db
from indexed.retro.db_blocks import individual_blocks
from indexed.retro.db_text import BertLengths, ChunkDecoder
from indexed.retro.project import read_config
from indexed.retro.publishing import Changes, publish
from indexed.retro.queries import Queries
from indexed.text.engines import choose_engine
from indexed.text.tokenizer import load_tokenizer
from tests import models, retro_oracle
from tests.datasets import write_dataset

EOD, SPACE = 50256, 220
WORDS = ["the", "Naïve", "re-entry,", "東京", "🙂", "\n\n", "unaffable", "[SEP]", "1984", " " * 20]


def tokenizers():
    return {"tokenizer": models.folder(models.GPT2), "bert_tokenizer": models.folder(models.BERT)}


def build_db(project, **options):
    if infos := db.build_db(project, **options):
        publish(project, db_changes(project, infos))
    return infos


def with_neighbors(project, lowest=0):
    """Random neighbours, which cover more cases than a search would."""
    rng, count, names = np.random.default_rng(0), len(ChunkTable(project)), {}
    for split in filter(project.sample_counts.get, project.sample_counts):
        blocks = Queries(project, split).neighbor_blocks(lowest)
        for block in blocks:
            ids = rng.integers(lowest, count, (block.end - block.start, 3))
            ids[0, 0] = count - 1
            blocks.write(block, {"neighbors": ids})
        names[split] = blocks.folder.name
    publish(project, Changes(), neighbor_dirs=names)
    return project.folder


def contents(folder):
    found = {}
    for path in folder.rglob("*.hdf5"):
        with h5py.File(path) as file:
            arrays = {name: (array.dtype, array.shape, array[()].tolist()) for name, array in file.items()}
        found[str(path.relative_to(folder))] = arrays
    return found


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("project"), random.Random(0)
    gpt = load_tokenizer(models.folder(models.GPT2))
    (folder / "data").mkdir()
    for name, count in (("a", 100), ("b", 40)):
        texts = [" ".join(rng.choices(WORDS, k=rng.randrange(1, 20))) for _ in range(count)]
        documents = [gpt.encode(text) + [EOD] * rng.randrange(3) for text in texts]
        documents[3:6] = [EOD], [SPACE] * 9, rng.choices(range(EOD), k=200)
        write_dataset(folder / "data" / name, [[ids] for ids in documents])
    project = Project(
        folder,
        ["0.7", "a", "0.3", "b"],
        seq_length=32,
        chunk_length=8,
        split="80,10,10",
        block_size=50,
        doc_block_size=30,
        train_samples=101,
        eval_interval=10,
        eval_iters=2,
        global_batch_size=4,
        **tokenizers(),
    )
    build_db(project, ntrain=55)
    with_neighbors(project)
    return project


@pytest.fixture(scope="module")
def oracle(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    shutil.copytree(built.folder / "data", folder / "data")
    tables = {
        "blend": ["0.7", "a", "0.3", "b"],
        "split": built.split,
        "chunk_length": 8,
        "doc_block_size": 30,
    }
    return folder, retro_oracle.ask(
        folder,
        *tokenizers().values(),
        tables={"folder": folder, "ntrain": 55, **tables},
        items={"folder": built.folder, "counts": [101, 24, 8]},
    )


@pytest.fixture
def small(tmp_path):
    """Byte tokens, in a dataset outside the project."""

    def make(documents=None, **options):
        documents = documents or [[[97 + at] * 9 + [256]] for at in range(10)]
        settings = {"seq_length": 8, "chunk_length": 4, "doc_block_size": 3, "tokenizer": "bytes"} | options
        prefix = write_dataset(tmp_path / "text", documents)
        return Project(tmp_path / "project", prefix, bert_tokenizer="bytes", **settings)

    return make


def test_tables_equal_the_oracles(built, oracle):
    ours = contents(built.db_dir)
    assert ours == contents(oracle[0] / "db")
    assert len(ours) == 9 and ours["individual/a/000-030.hdf5"]["chunks_invalid"][2]
    infos = "db/indexed_dataset_infos.json"
    assert (built.folder / infos).read_text() == (oracle[0] / infos).read_text()


def test_the_oracle_reads_our_folder_and_gives_our_items(built, oracle):
    for split, theirs in zip(("train", "valid", "test"), oracle[1]["items"], strict=True):
        dataset = RetroDataset(built.folder, split)
        assert theirs == [{k: [v.dtype.name, v.tolist()] for k, v in item.items()} for item in dataset]
    assert len(oracle[1]["items"][0]) == 102


def test_queries_are_the_chunks_and_documents_of_the_samples(built):
    queries, dataset = Queries(built, "train"), RetroDataset(built.folder)
    chunks = np.concatenate([dataset[at]["text"][:-1].reshape(4, 8) for at in range(101)])
    assert np.array_equal(np.concatenate([one.tokens for one in queries.batches(3, 404, 7)]), chunks[3:])
    batch = queries.batch(6, 41)
    assert batch.samples.tolist() == [query // 4 for query in range(6, 41)]
    expected = set()
    for sample in range(1, 11):
        owner, number = queries.blend.locate(sample)
        expected |= {(sample, owner, row[0]) for row in queries.blend.datasets[owner].windows.pieces(number)}
    assert set(map(tuple, batch.documents.tolist())) == expected


def test_a_moved_project_pickles_and_feeds_loader_workers(built, tmp_path):
    from torch.utils.data import DataLoader

    dataset = RetroDataset(shutil.copytree(built.folder, tmp_path / "moved"), "test")
    expected = [item["neighbor_tokens"].tolist() for item in dataset]
    assert [item["neighbor_tokens"].tolist() for item in pickle.loads(pickle.dumps(dataset))] == expected
    batches = DataLoader(dataset, batch_size=4, num_workers=2)
    assert [row for batch in batches for row in batch["neighbor_tokens"].tolist()] == expected


@pytest.mark.parametrize("model", [models.GPT2, models.SMOL, models.T5])
def test_batch_decoding_equals_the_reference(model):
    tokenizer, rng = load_tokenizer(models.folder(model)), np.random.default_rng(0)
    tokens = np.r_[np.arange(tokenizer.vocab_size // 8 * 8), rng.integers(0, 280, 8000)].reshape(-1, 8)
    lengths = rng.integers(1, 9, len(tokens))
    expected = [tokenizer.decode(row[:length]) for row, length in zip(tokens, lengths, strict=True)]
    decoder = ChunkDecoder(tokenizer)
    assert decoder.decode(tokens, lengths) == expected
    with pytest.raises(TokenizerError, match="id 99999"):
        decoder.decode(np.array([[5, 99999]]))


@pytest.mark.parametrize("legacy", [False, True])
def test_bert_lengths_equal_those_of_each_whole_text(legacy):
    gpt, rng = load_tokenizer(models.folder(models.GPT2)), np.random.default_rng(0)
    vocab = models.folder(models.BERT) / "vocab.txt"
    bert = load_tokenizer(type="BertWordPieceLowerCase", vocab_file=vocab, legacy=legacy)
    common = gpt.encode(" ".join([*WORDS, "ΟΔΟΣ", "e\u0301", "a\x00 \x0b", "<|endoftext|>"]))
    ids = np.where(rng.random(30000) < 0.5, rng.integers(0, EOD, 30000), rng.choice(common, 30000))
    ids = np.r_[ids, common * 10]
    chunks = np.split(ids, np.unique(rng.integers(1, len(ids), 4000)))
    expected = [len(bert.encode(gpt.decode(chunk))) - len(bert.encode("")) for chunk in chunks]
    counter = BertLengths(ChunkDecoder(gpt), choose_engine(bert))
    assert counter.count(ids, np.array([len(chunk) for chunk in chunks])).tolist() == expected


def test_a_folder_a_dataset_and_a_length_are_enough(tmp_path):
    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"text": f"n {at} " * 40}) + "\n" for at in range(9))
    )
    indexed.preprocess(tmp_path / "in.jsonl", tmp_path / "x", tokenizer="bytes", append_eod=True, workers=1)
    project = Project(tmp_path / "project", tmp_path / "x_text_document", seq_length=128)
    assert build_db(project)[0]["n_chunks_train"] == 27
    assert project.sample_counts == {"train": 9 * 161 // 128, "valid": 0, "test": 0}
    assert RetroDataset(with_neighbors(project))[0]["neighbor_tokens"].shape == (2, 2, 128)
    assert len(contents(project.db_dir / "individual")) == 1


@pytest.mark.parametrize(("split", "train"), [("9,1,0", 9), ("969,30,1", 10), ("66,34", 7)])
def test_train_documents_are_those_of_the_gpt_split(small, split, train):
    assert build_db(small(split=split))[0]["n_docs_train"] == train


def test_empty_documents_empty_blocks_and_sentences(small):
    project = small([[[], [256], [256]], [[1, 2, 3, 4, 5], [6, 256]]], split="1")
    assert build_db(project)[0]["n_docs"] == 5
    assert ChunkTable(project).rows.tolist() == [[0, 3, 0, 4, 4], [0, 3, 4, 5, 1], [0, 4, 0, 1, 1]]
    assert ChunkTable(project).tokens(slice(1, 2)).tolist() == [[5, 256, 256, 256]]


def test_a_missing_neighbor_is_padding(small):
    build_db(project := small())
    items = list(RetroDataset(with_neighbors(project, lowest=-1), num_neighbors=3))
    ids, tokens = (
        np.array([item[name] for item in items]) for name in ("neighbor_chunks", "neighbor_tokens")
    )
    missing = ids[..., 0] < 0
    assert missing.any() and (ids[missing] == -1).all()
    assert np.array_equal((tokens == 256).all(axis=-1), missing)
    with pytest.raises(OptionError, match="only 3 were saved"):
        RetroDataset(project.folder, num_neighbors=4)


def test_changed_settings_and_tokens_are_never_served_stale(small, tmp_path):
    build_db(project := small())
    with_neighbors(project)
    names = read_config(project.folder)["retro_neighbor_dirs"]
    publish(replace(project, seed=1), Changes())
    with pytest.raises(MissingFileError, match="run query-neighbors"):
        RetroDataset(project.folder)
    publish(replace(project, seed=1), Changes(), neighbor_dirs=names)
    with pytest.raises(OptionError, match="other data or settings"):
        RetroDataset(project.folder)
    changed = replace(project, chunk_length=8, doc_block_size=5)
    with pytest.raises(MissingFileError, match="run db-build"):
        ChunkTable(changed)
    build_db(changed)
    build_db(replace(changed, folder=tmp_path / "fresh"))
    assert contents(changed.db_dir) == contents(tmp_path / "fresh/db")
    same_index = small([[[256] * 10]] * 10, chunk_length=8, doc_block_size=5)
    assert len(individual_blocks(same_index)[0].missing()) == 2


def test_shards_on_workers_make_one_database(small, tmp_path):
    project = small()
    with LocalExecutor(1) as executor:
        build_db(project, shard=Shard(1, 2), executor=executor)
    with pytest.raises(MissingFileError, match=r"lacks 2 of its 4 .*00-03.hdf5, 06-09.hdf5"):
        merge_db(project)
    made = []
    build_db(project, progress=lambda *counts: made.append(counts))
    assert made == [(1, 2), (2, 2)]
    build_db(replace(project, folder=tmp_path / "whole"))
    assert contents(project.db_dir) == contents(tmp_path / "whole/db")


def test_validation_finds_damage_and_deletes_nothing(small):
    build_db(project := small())
    build_db(project, validate=1)
    path = individual_blocks(project)[0].holding(4).path
    with h5py.File(path, "r+") as file:
        file["chunks_valid"][0, 3] = 77
    with pytest.raises(FormatError, match=r"chunks_valid in .*03-06"):
        build_db(project, validate=1)
    path.write_bytes(b"torn")
    with pytest.raises(MissingFileError, match="03-06"):
        build_db(project, validate=1)
    assert path.read_bytes() == b"torn"
    build_db(project)
    build_db(project, validate=1)


def test_a_failed_write_leaves_no_block(small):
    blocks = individual_blocks(small())[0]
    with pytest.raises(TypeError):
        blocks.write(blocks.holding(0), {"good": np.arange(3), "bad": np.array([object()])})
    assert not list(blocks.work.iterdir()) and not blocks.folder.exists()


def test_bad_settings_are_refused(small):
    with pytest.raises(OptionError, match="10 is no multiple of the chunk length 4"):
        small(seq_length=10)
    with pytest.raises(OptionError, match=r"takes 31 chunks .* has 30"):
        build_db(small(), ntrain=31)
    with pytest.raises(MissingFileError, match="no dataset absent"):
        replace(small(), data="absent")
