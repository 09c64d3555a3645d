import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

import indexed
from indexed.errors import IndexedError
from indexed.samples.sampler import PretrainingSampler
from indexed.samples.span_corruption import SpanCorruptionDataset
from tests import models
from tests.datasets import write_dataset

IDS = {"sentinels": range(999, 899, -1), "eos": 1}


@pytest.fixture
def prefix(tmp_path):
    """The tokens 2 to 801, once each, in 40 documents."""
    return write_dataset(tmp_path / "data", np.arange(2, 802).reshape(40, 1, 20))


def rebuilt(item):
    inputs, labels = item["input_ids"].tolist(), item["labels"].tolist()
    assert inputs.pop() == labels.pop() == 1
    hidden = {}
    for token in labels:
        if token >= 900:
            span = hidden[token] = []
        else:
            span.append(token)
    assert all(hidden.values())
    assert (
        list(hidden) == [token for token in inputs if token >= 900] == list(IDS["sentinels"][: len(hidden)])
    )
    return [raw for token in inputs for raw in hidden.get(token, [token])]


@pytest.mark.parametrize(
    ("length", "density", "mean"), [(3, 0.15, 3), (32, 0.15, 3), (50, 0.5, 8), (512, 0.15, 3)]
)
def test_input_and_target_rebuild_the_text(prefix, length, density, mean):
    dataset = SpanCorruptionDataset(
        prefix, seq_length=length, noise_density=density, mean_noise_span_length=mean, **IDS
    )
    assert len(dataset) == 800 // dataset.window_length
    seen = []
    for index, item in enumerate(dataset):
        assert item["attention_mask"].tolist() == [1] * length
        assert (len(item["input_ids"]), len(item["labels"])) == (length, dataset.target_length)
        assert rebuilt(item) == dataset.windows.read(index).tolist()
        seen += rebuilt(item)
    assert len(set(seen)) == len(seen) == len(dataset) * dataset.window_length


def test_noise_depends_on_seed_and_sample_alone(prefix):
    def layouts(items):
        return [(item["input_ids"] >= 900).tobytes() for item in items]

    dataset, other = (
        SpanCorruptionDataset(prefix, seq_length=100, num_samples=20, seed=s, **IDS) for s in (1, 2)
    )
    copy = pickle.loads(pickle.dumps(dataset))
    assert layouts(copy[-back] for back in range(1, len(copy) + 1))[::-1] == layouts(dataset)
    assert len({*layouts(dataset), *layouts(other)}) == len(dataset) + len(other) >= 40


def test_fingerprint_covers_the_options(prefix):
    changes = [{}, {}, {"seed": 1}, {"eos": 0}, {"noise_density": 0.151}, {"documents": range(9)}]
    prints = [SpanCorruptionDataset(prefix, seq_length=32, **IDS | change).fingerprint for change in changes]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 5


def test_batch_trains_t5(prefix):
    from transformers import T5Config, T5ForConditionalGeneration

    dataset = SpanCorruptionDataset(prefix, seq_length=32, **IDS)
    sampler = PretrainingSampler(dataset, micro_batch_size=4)
    batch = next(iter(DataLoader(dataset, batch_sampler=sampler, num_workers=1)))
    config = T5Config(
        vocab_size=1000, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = T5ForConditionalGeneration(config)
    output = model(**batch)
    output.loss.backward()
    assert output.logits.shape == (4, dataset.target_length, 1000)
    assert 0 < model.shared.weight.grad.abs().sum() < np.inf


def test_ids_come_from_the_tokenizer(prefix):
    dataset = SpanCorruptionDataset(prefix, seq_length=512, tokenizer=models.folder(models.T5))
    assert (dataset.window_length, dataset.target_length, dataset.eos) == (568, 114, 1)
    assert dataset.sentinels.tolist() == list(range(32099, 32071, -1))


def test_eos_comes_from_the_manifest(tmp_path):
    (tmp_path / "text.jsonl").write_text('{"text": "a few words of text"}\n' * 5)
    indexed.preprocess(
        tmp_path / "text.jsonl", tmp_path / "out", tokenizer="bytes", append_eod=True, workers=1
    )
    data = indexed.MMapIndexedDataset(tmp_path / "out_text_document")
    assert SpanCorruptionDataset(data, seq_length=16, sentinels=[999])[0]["labels"][-1] == data[0][-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sentinels": None}, "pass tokenizer= or sentinels="),
        ({"sentinels": None, "tokenizer": "bytes"}, "extra_ids=2"),
        ({"sentinels": [900]}, "needs 2 sentinels"),
        ({"sentinels": [900, 900]}, "must differ"),
        ({"eos": None}, "pass eos="),
        ({"seq_length": 2}, "seq_length"),
        ({"noise_density": 1}, "lower the density"),
        ({"noise_density": 15}, "noise_density"),
    ],
)
def test_bad_options(prefix, options, cause):
    with pytest.raises(IndexedError, match=cause):
        SpanCorruptionDataset(prefix, **{"seq_length": 32} | IDS | options)
