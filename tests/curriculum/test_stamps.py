"""A ranking is accepted for the samples that it was measured on, and for no others."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import indexed
from indexed.curriculum import CurriculumSampler, Metric, TrainingSamples, analyze
from indexed.errors import FormatError, IndexedWarning, OptionError, OutputExistsError
from tests.app_writers import without_workers
from tests.datasets import write_dataset

pytestmark = pytest.mark.filterwarnings("error::indexed.errors.IndexedWarning")

TOKENIZER = indexed.load_tokenizer("bytes")
FIRST = Metric("first", lambda batch: batch["text"][:, 0])
FIXED_LENGTH = {"short_seq_probability": 0.0}


@pytest.fixture(autouse=True)
def _in_this_process():
    with without_workers():
        yield


def write_text(prefix, seed=0, changed_token=None):
    tokens = np.random.default_rng(seed).integers(97, 123, (300, 4, 10))
    if changed_token is not None:
        tokens.ravel()[changed_token] = 65
    return write_dataset(prefix, [list(document) for document in tokens])


@pytest.fixture
def prefix(tmp_path):
    return write_text(tmp_path / "text")


def samples_of(data, **options):
    return TrainingSamples(data, seq_length=16, split="1", generation="core", tokenizer=TOKENIZER, **options)


def rank(dataset, save, **options):
    return analyze(dataset, save, metrics=[FIRST], workers=1, **options)


def sampler(dataset, save):
    config = {
        "index_to_sample_path": f"{save}/first/first_index_to_sample",
        "index_to_metric_path": f"{save}/first/first_index_to_metric",
        "difficulty_type": "value",
        "clustering_type": "schedule_based",
        "min_difficulty": 300,
        "max_difficulty": 300,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 9, "difficulty_step": 10},
    }
    return CurriculumSampler(dataset, metrics={"first": config}, micro_batch_size=2)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_bos(dataset):
    """A user's own class, which adds a token and cuts the rest."""
    return [{"tokens": np.r_[1, item["tokens"][:12]]} for item in dataset]


@pytest.mark.parametrize("kind", ["gpt", "blend", "bert", "own class"])
def test_another_class_is_refused_with_another_seed_only(tmp_path, prefix, kind):
    data, options = prefix, {}
    if kind == "blend":
        data, options = {prefix: 1, write_text(tmp_path / "other", 1): 2}, {"num_samples": 200}

    def training(seed):
        if kind == "bert":
            return indexed.BERTDataset(prefix, seq_length=32, tokenizer=TOKENIZER, seed=seed, **FIXED_LENGTH)
        counts = (options.get("num_samples"), 0, 0)
        train = indexed.build_splits(
            indexed.GPTDataset, data, split="1", num_samples=counts, seq_length=16, seed=seed
        )[0]
        return with_bos(train) if kind == "own class" else train

    if kind == "bert":
        scored = TrainingSamples(
            prefix, data_type="BERT", seq_length=32, split="1", tokenizer=TOKENIZER, seed=1, **FIXED_LENGTH
        )
    else:
        scored = samples_of(data, seed=1, **options)
    rank(scored, tmp_path)

    assert len(next(iter(sampler(training(1), tmp_path)))) == 2
    with pytest.raises(OptionError, match="ranks other samples"):
        sampler(training(2), tmp_path)


@pytest.mark.parametrize("training", [samples_of, lambda data: indexed.GPTDataset(data, seq_length=16)])
def test_a_touch_or_a_copy_changes_nothing_but_one_token_does(tmp_path, prefix, training):
    rank(samples_of(prefix), tmp_path, task="map")
    for suffix in (".bin", ".idx"):
        os.utime(f"{prefix}{suffix}", (1, 1))
        shutil.copy(f"{prefix}{suffix}", tmp_path / f"copy{suffix}")
    rank(samples_of(tmp_path / "copy"), tmp_path, task="reduce")
    for same in (prefix, tmp_path / "copy"):
        sampler(training(same), tmp_path)

    for position in (0, 5003, -1):
        write_text(prefix, changed_token=position)
        with pytest.raises(OptionError, match="ranks other samples"):
            sampler(training(prefix), tmp_path)
        with pytest.raises(FormatError, match="its data differs"):
            rank(samples_of(prefix), tmp_path, task="reduce")


def test_stamps_of_the_first_release_still_count(tmp_path, prefix):
    rank(samples_of(prefix), tmp_path, task="map")
    rank(samples_of(prefix), tmp_path, task="reduce")
    for path in tmp_path.rglob("*.stamp"):
        stamp = json.loads(path.read_text())
        assert stamp["data"] == "955a8a429b7b11af9f0bb15e1a40a395"
        del stamp["samples"]
        path.write_text(json.dumps(stamp))

    sampler(samples_of(prefix), tmp_path)
    with pytest.raises(OptionError, match="ranks other samples"):
        sampler(samples_of(prefix, seed=2), tmp_path)
    with pytest.warns(IndexedWarning, match="only be compared with a TrainingSamples"):
        sampler(indexed.GPTDataset(prefix, seq_length=16), tmp_path)
    rank(samples_of(prefix), tmp_path, task="reduce")


def test_a_stamp_that_says_nothing_of_the_ranking_gives_a_warning(tmp_path, prefix):
    rank(samples_of(prefix), tmp_path)
    earlier = (stamp := tmp_path / "first/measured.stamp").read_bytes()
    rank(samples := samples_of(prefix, seed=2), tmp_path)
    for content, reason in ((earlier, "belongs to an earlier result"), (earlier[:9], "is damaged")):
        stamp.write_bytes(content)
        with pytest.warns(IndexedWarning, match=reason):
            sampler(samples, tmp_path)
    stamp.unlink()  # As in DeepSpeed's own results.
    sampler(samples, tmp_path)


def test_a_failure_in_the_second_pass_leaves_all_the_earlier_results(tmp_path, prefix):
    analyze(samples_of(prefix), tmp_path / "out", metrics=["vocab_rarity"])
    before, passes = files_in(tmp_path / "out"), []

    def fail_in_second_pass(done, total):
        passes.append(done)
        if len(passes) == 2:
            raise KeyboardInterrupt

    other = samples_of(write_text(tmp_path / "other", 1))
    with pytest.raises(KeyboardInterrupt):
        analyze(other, tmp_path / "out", metrics=["vocab_rarity"], progress=fail_in_second_pass)
    assert files_in(tmp_path / "out") == before


def test_a_metric_of_the_other_kind_leaves_no_old_ranking(tmp_path, prefix):
    rank(samples_of(prefix), tmp_path)
    total = Metric("first", lambda batch: batch["text"].sum(axis=0), accumulate=True)
    analyze(samples_of(prefix), tmp_path, metrics=[total], workers=1)
    names = ["first_metric_value.bin", "first_metric_value.idx", "measured.stamp"]
    assert sorted(os.listdir(tmp_path / "first")) == names


@pytest.mark.parametrize(("task", "folder"), [(None, "first"), ("map", "first/worker0_thread0")])
def test_neither_an_input_nor_a_foreign_file_is_replaced(tmp_path, prefix, task, folder):
    (place := tmp_path / "out" / folder).mkdir(parents=True)
    inside = samples_of(write_text(place / "first_sample_to_metric"), cache_dir=tmp_path / "cache")
    before = files_in(place)
    with pytest.raises(OptionError, match="both an input"):
        rank(inside, tmp_path / "out", task=task)
    assert files_in(place) == before

    (foreign := place / "first_sample_to_metric.idx").write_text("notes")
    with pytest.raises(OutputExistsError, match="not an analyzer's result"):
        rank(samples_of(prefix), tmp_path / "out", task=task)
    assert foreign.read_text() == "notes"


def test_a_tilde_is_the_home_folder(tmp_path, prefix, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    rank(samples_of("~/text"), "~/out")
    with pytest.raises(OptionError, match="ranks other samples"):
        sampler(samples_of(prefix, seed=2), "~/out")
    assert not list(Path.cwd().iterdir())
