import importlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import indexed
from indexed.errors import FormatError, OptionError
from indexed.order.packing import pack
from tests.commands import ROOT
from tests.datasets import write_dataset


def naive_fills(sizes, capacity):
    windows = []
    for size in sorted(sizes, reverse=True):
        fitting = [number for number, fill in enumerate(windows) if fill + size <= capacity]
        if fitting:
            windows[max(fitting, key=windows.__getitem__)] += size
        else:
            windows.append(size)
    return sorted(windows)


@given(
    st.lists(st.integers(0, 400), max_size=80),
    st.integers(1, 300),
    st.sampled_from(["split", "truncate", "drop"]),
)
def test_packing_is_best_fit_decreasing(lengths, size, rule):
    offsets = {
        "split": lambda n: range(0, n, size),
        "truncate": lambda n: [0][:n],
        "drop": lambda n: [0] * (0 < n <= size),
    }
    expected = {(d, at): min(n - at, size) for d, n in enumerate(lengths) for at in offsets[rule](n)}

    packing = pack(np.array(lengths, np.int64), size, rule, np.random.RandomState(0))

    pieces = list(zip(packing.documents.tolist(), packing.offsets.tolist(), strict=True))
    assert sorted(pieces) == sorted(expected)
    fills = [
        sum(map(expected.get, pieces[a:b])) for a, b in zip(packing.starts, packing.starts[1:], strict=False)
    ]
    assert sorted(fills) == naive_fills(expected.values(), size)
    assert packing.counts[2:] == (
        sum(n > size for n in lengths),
        sum(fills),
        sum(lengths) - sum(fills),
        len(fills) * size - sum(fills),
    )


def test_items_by_hand(tmp_path):
    prefix = write_dataset(tmp_path / "a", [[[1, 2], [3, 4, 5, 6, 7, 8]], [], [[0, 0, 9]]])
    write_dataset(f"{prefix}_loss_mask", [[[0, 0], [1, 1, 0, 0, 1, 1]], [], [[0, 1, 1]]], np.uint8)
    data = pickle.loads(pickle.dumps(indexed.PackedDataset(tmp_path, seq_length=6)))

    mixed, whole = sorted(
        ({key: value.tolist() for key, value in item.items()} for item in data), key=lambda i: i["tokens"]
    )

    assert (whole["labels"], whole["loss_mask"]) == ([2, 3, 4, 5, 6, 7], [0, 1, 1, 0, 0, 1])
    assert mixed == {
        "tokens": [0, 0, 9, 7, 8, 0],
        "labels": [0, 9, 0, 8, 0, 0],
        "loss_mask": [1, 1, 0, 1, 0, 0],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "cu_seqlens": [0, 3, 5, 6, 6, 6, 6],
        "max_seqlen": 3,
    }
    assert (
        sum(
            item["loss_mask"].sum()
            for item in indexed.PackedDataset(prefix, seq_length=6, use_loss_mask=False)
        )
        == 9
    )


def test_a_mask_of_other_lengths_is_refused(tmp_path):
    prefix = write_dataset(tmp_path / "a", [[[1, 2]], [[3]]])
    write_dataset(f"{prefix}_loss_mask", [[[1]], [[1, 1]]], np.uint8)
    with pytest.raises(FormatError, match="other lengths"):
        indexed.PackedDataset(prefix, seq_length=4)
    with pytest.raises(OptionError, match="raise seq_length"):
        indexed.PackedDataset(prefix, seq_length=1, documents=[0], long_documents="drop", use_loss_mask=False)


@pytest.fixture
def prefix(tmp_path):
    rng = np.random.default_rng(0)
    documents = [[rng.integers(1, 1000, rng.integers(2, 20))] for _ in range(60)]
    write_dataset(tmp_path / "a_loss_mask", [[ids % 3 > 0] for (ids,) in documents], np.uint8)
    return write_dataset(tmp_path / "a", documents)


def test_seeds_epochs_blends_and_samplers(prefix):
    def order(**options):
        return [item["tokens"].tolist() for item in indexed.PackedDataset(prefix, seq_length=32, **options)]

    one = order()
    longer = order(num_samples=len(one) + 1)
    assert longer[: len(one)] == one != order(seed=1)
    assert sorted(longer[len(one) :]) == sorted(one)

    blend = {indexed.MMapIndexedDataset(prefix): weight for weight in (1, 3)}
    train, _, _ = indexed.build_splits(
        indexed.PackedDataset, blend, split="9,1", num_samples=(40, 0, 0), seq_length=32
    )
    loader = torch.utils.data.DataLoader(
        train, batch_sampler=indexed.PretrainingSampler(train, micro_batch_size=4)
    )
    assert [batch["cu_seqlens"].shape for batch in loader] == [(4, 33)] * 10


def test_the_loss_of_a_packed_batch_is_that_of_its_documents_one_by_one(prefix, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("fine_tune")
    model, data = example.tiny_model().eval(), indexed.PackedDataset(prefix, seq_length=48)
    for weights in model.parameters():  # Large weights, so that attention across documents would show.
        torch.nn.init.normal_(weights, std=0.5)

    total = count = 0
    for document in (number for index in range(3) for number in data.pieces(index)[:, 0]):
        ids = torch.tensor(data.data.document(document).astype(np.int64))[None]
        labels = torch.where(torch.tensor(data.mask.document(document) == 1), ids, -100)
        if trained := int((labels[0, 1:] != -100).sum()):
            total, count = total + model(input_ids=ids, labels=labels).loss.item() * trained, count + trained

    packed = example.packed_loss(model, torch.utils.data.default_collate([data[index] for index in range(3)]))
    assert packed.item() == pytest.approx(total / count, rel=1e-5)
