import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import (
    MMapIndexedDataset as DeepSpeedReader,
)
from megatron.core.datasets.indexed_dataset import IndexedDataset

import indexed
from indexed.compat.legacy import dataset_utils, gpt_dataset, host
from indexed.curriculum import CurriculumSampler, Metric, TrainingSamples, analyze
from indexed.errors import FormatError, IndexedWarning, MissingFileError, OptionError
from tests import deepspeed_oracle as oracle
from tests.commands import pair_bytes, write_jsonl
from tests.datasets import write_dataset

TOKENIZER = indexed.load_tokenizer("bytes")
FILES = ["sample_to_metric", "index_to_metric", "index_to_sample", "index_to_sample_percentile_merged"]
ALL = ["total_vocab_freq", "seqlen", "vocab_rarity", "seqlen_vocab_rarity"]


def zipf_dataset(prefix, seed=0):
    rng = np.random.default_rng(seed)
    sentences = (np.minimum(rng.zipf(1.3, rng.integers(2, 30)), 255) for _ in range(10**6))
    return write_dataset(prefix, [[next(sentences) for _ in range(rng.integers(2, 9))] for _ in range(251)])


@pytest.fixture
def prefix(tmp_path):
    return zipf_dataset(tmp_path / "data")


def samples_of(data, data_type="GPT", **options):
    return TrainingSamples(
        data, **{"data_type": data_type, "seq_length": 48, "tokenizer": TOKENIZER, **options}
    )


def files_of(name):
    return [f"{name}/{name}_{what}" for what in (["metric_value"] if name == "total_vocab_freq" else FILES)]


@pytest.mark.parametrize(("data_type", "metrics"), [("GPT", ALL[::2]), ("BERT", ALL)])
def test_the_files_hold_deepspeeds_values_for_both_readers(tmp_path, prefix, data_type, metrics):
    samples = samples_of(prefix, data_type)
    results = analyze(samples, tmp_path / "ours", metrics=metrics[1:])

    for name in metrics:
        function = oracle.torch_metric(name, results["total_vocab_freq"], 384)
        theirs = oracle.analyzer(
            oracle.Indexed(samples.__getitem__, len(samples)), tmp_path / "theirs", name, function
        )
        theirs.run_map()
        theirs.run_reduce()
        for file in files_of(name):
            expected = DeepSpeedReader(str(tmp_path / "theirs" / file))
            readers = (
                DeepSpeedReader(str(tmp_path / "ours" / file)),
                IndexedDataset(str(tmp_path / "ours" / file)),
            )
            for reader in (*readers, indexed.MMapIndexedDataset(tmp_path / "theirs" / file)):
                assert [reader[n].tolist() for n in range(len(reader))] == [
                    row.tolist() for row in expected[:]
                ]
            assert readers[0].doc_idx.tolist() == expected.doc_idx.tolist()

    with pytest.warns(IndexedWarning, match="no stamp"):
        reduced = analyze(samples, tmp_path / "theirs", metrics=metrics, task="reduce")
    np.testing.assert_equal(reduced, results)


@pytest.mark.parametrize("data_type", ["GPT", "BERT"])
@pytest.mark.parametrize(
    ("blended", "wanted", "epochs"), [(False, 700, None), (False, 900, 3), (True, 300, None)]
)
def test_the_samples_are_those_of_the_older_generation(
    tmp_path, prefix, monkeypatch, data_type, blended, wanted, epochs
):
    ids = {role: getattr(TOKENIZER, role) for role in ("cls", "sep", "mask", "pad")}
    vocabulary = {value: token for token, value in TOKENIZER.vocabulary().items()}
    arguments = {"train_data_exact_num_epochs": epochs}
    monkeypatch.setattr(host, "get_tokenizer", lambda: SimpleNamespace(inv_vocab=vocabulary, **ids))
    monkeypatch.setattr(host, "argument", lambda name, default=None: arguments.get(name, default))
    blend = {prefix: 1.0, zipf_dataset(tmp_path / "other", 1): 2.0} if blended else prefix
    words = [word for path, weight in blend.items() for word in (weight, path)] if blended else [prefix]
    common = (words, "mmap", "1,1,1", [wanted, 1, 1], 48)
    if data_type == "GPT":
        train = gpt_dataset.build_train_valid_test_datasets(*common, 7, True)[0]
    else:
        train = dataset_utils.build_train_valid_test_datasets(*common, 0.0, 0.1, 7, True, binary_head=True)[0]

    samples = samples_of(blend, data_type, split="1,1,1", num_samples=wanted, epochs=epochs, seed=7)

    assert len(samples) == len(train)
    for key, rows in samples.batch(np.arange(len(samples))).items():
        np.testing.assert_equal(rows, [train[number][key] for number in range(len(train))])


def test_the_switch_gives_megatron_cores_samples(prefix):
    train = indexed.build_splits(
        indexed.GPTDataset, prefix, split="1,1,1", num_samples=(99, 0, 0), seq_length=48
    )[0]
    core, older = (
        samples_of(prefix, split="1,1,1", num_samples=99, generation=each) for each in ("core", "legacy")
    )
    np.testing.assert_equal([item["text"][:-1] for item in core], [item["tokens"] for item in train])
    assert core.fingerprint != older.fingerprint


def test_tasks_batch_sizes_and_workers_change_nothing(tmp_path, prefix, monkeypatch):
    monkeypatch.setattr("indexed.curriculum.measuring._UNIT_SAMPLES", 50)
    samples = samples_of(prefix, "BERT")
    analyze(samples, tmp_path / "whole", metrics=ALL, batch_size=7, workers=2)
    for metrics in (ALL[:2], ALL[2:]):
        options = {"metrics": metrics, "num_workers": 2, "num_threads": 3, "workers": 1}
        for worker in range(2):
            assert analyze(samples, tmp_path / "parts", task="map", worker_id=worker, **options) == {}
        analyze(samples, tmp_path / "parts", task="reduce", **options)
    for file in (file for name in ALL for file in files_of(name)):
        assert pair_bytes(tmp_path / "parts" / file) == pair_bytes(tmp_path / "whole" / file)


def test_any_function_of_any_dataset_with_more_parts_than_samples(tmp_path):
    dataset = [{"x": np.array([n, -n]), "y": 2**40} for n in range(5)]
    metrics = [
        Metric("each", lambda batch: batch["x"][:, 1] * batch["y"] + batch["index"]),
        Metric("sum", lambda batch: batch["x"].sum(0), accumulate=True),
    ]
    for task in ("map", "reduce"):
        results = analyze(dataset, tmp_path, metrics=metrics, batch_size=3, task=task, num_threads=7)
    assert results["sum"].tolist() == [10, -10]
    stored = indexed.MMapIndexedDataset(tmp_path / "each/each_sample_to_metric")
    assert stored.tokens.tolist() == [n - n * 2**40 for n in range(5)]


def test_a_reduce_names_a_missing_or_stale_part_which_can_be_redone_alone(tmp_path, prefix):
    def run(task, seed=1, metrics="total_vocab_freq", **options):
        return analyze(
            samples_of(prefix, seed=seed), tmp_path, metrics=metrics, task=task, num_threads=3, **options
        )

    with pytest.raises(MissingFileError, match="map and reduce total_vocab_freq first"):
        run("map", metrics="vocab_rarity")
    run("map")
    shutil.rmtree(tmp_path / "total_vocab_freq/worker0_thread1")
    run("map", seed=2, specific_threads=[2])
    with pytest.raises(
        FormatError, match=r"(?s)2 of 3.*thread1 is missing.*threads=1.*thread2 is stale: its data"
    ):
        run("reduce")
    run("map", specific_threads=[1, 2])
    assert run("reduce")["total_vocab_freq"].sum() == 49 * len(samples_of(prefix))


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        ("seqlen", "needs BERT data"),
        ("entropy", "no metric 'entropy'"),
        (Metric("a", lambda batch: batch["text"]), r"shape \(3, 49\)"),
        (Metric("a", lambda batch: batch["text"][:, 0], accumulate=True), "as long for any batch"),
        (Metric("a", lambda batch: batch["index"] + 0.5), "whole numbers"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused_before_the_pass(tmp_path, prefix, metric, cause):
    seen = []
    with pytest.raises(OptionError, match=cause):
        analyze(samples_of(prefix), tmp_path / "out", metrics=["vocab_rarity", metric], progress=seen.append)
    assert not seen
    assert not (tmp_path / "out").exists()


def test_ids_beyond_the_vocabulary_are_refused(tmp_path, prefix):
    with pytest.raises(OptionError, match="beyond the vocabulary of 100"):
        analyze(samples_of(prefix), tmp_path, metrics=["vocab_rarity"], vocab_size=100)


def test_the_command_takes_the_tokenizer_from_the_manifest(tmp_path, cli):
    texts = ["a" * 64] * 30 + ["\x1bQZXJ" * 13]
    indexed.preprocess(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "a", tokenizer="bytes")
    flags = [
        "--data-path",
        tmp_path / "a_text_document",
        "--seq-length",
        16,
        "--split",
        1,
        "--save",
        tmp_path / "out",
    ]
    flags += ["--analyzing-metric", "vocab_rarity", "--analyzing-data-type", "GPT", "--num-layers", 12]

    status, out, _ = cli("analyze", *flags, "--plot", tmp_path / "a.png", "--tensor-model-parallel-size", 2)
    assert status == 0
    assert "50%" in out and "\\x1bQZXJ" in out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert indexed.MMapIndexedDataset(tmp_path / "out" / files_of(ALL[0])[0]).token_count == 513
    assert (
        json.loads(cli("analyze", *flags, "--json")[1])["metrics"]["vocab_rarity"]["easiest"]["text"]
        == "a" * 17
    )


def test_threads_give_the_values_of_processes(tmp_path, prefix, monkeypatch):
    monkeypatch.setattr("indexed.curriculum.measuring._UNIT_SAMPLES", 7)
    blend = {prefix: 1.0, zipf_dataset(tmp_path / "other", 1): 2.0}
    samples, options = samples_of(blend, num_samples=900), {"metrics": ALL[::2], "batch_size": 3}
    with monkeypatch.context() as patch:
        patch.delattr("indexed.executors.choice.LocalExecutor")
        threaded = analyze(samples, tmp_path / "threads", **options)
    samples.reads_without_gil = False
    np.testing.assert_equal(threaded, analyze(samples, tmp_path / "processes", **options))


def test_results_from_other_samples_are_refused(tmp_path, prefix):
    samples, other = samples_of(prefix), samples_of(prefix, seed=7)
    analyze(samples, tmp_path, metrics=["vocab_rarity"], workers=1)
    with pytest.raises(OptionError, match="counts other samples"):
        analyze(other, tmp_path, metrics=["vocab_rarity"], task="map")
    config = {
        "index_to_sample_path": tmp_path / "vocab_rarity/vocab_rarity_index_to_sample_percentile_merged",
        "difficulty_type": "percentile",
        "clustering_type": "schedule_based",
        "min_difficulty": 10,
        "max_difficulty": 100,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 9, "difficulty_step": 10},
    }
    options = {"metrics": {"vocab_rarity": config}, "micro_batch_size": 2}
    first = next(iter(CurriculumSampler(samples, **options)))
    assert next(iter(CurriculumSampler(len(samples), **options))) == first
    with pytest.raises(OptionError, match="ranks other samples"):
        CurriculumSampler(other, **options)
