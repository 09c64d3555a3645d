import copy
import pickle

import numpy as np
import pytest

import indexed
from indexed.compat.core.indexed_dataset import IndexedDataset
from indexed.errors import FormatError, OptionError
from indexed.format.sharded import ShardedDataset
from indexed.samples.data import open_data
from tests.datasets import write_dataset

TOKENIZER = indexed.load_tokenizer("bytes", extra_ids=20)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder of very uneven shards, some of them empty, their merge, and all sequences as lists."""
    root, rng, sequences = tmp_path_factory.mktemp("pieces"), np.random.default_rng(0), []
    for number, count in enumerate([0, 1, 1, 0, 300, 2, 1, 40, 0]):
        documents = [
            [rng.integers(4, 256, rng.integers(1, 9)).tolist() for _ in range(rng.integers(1, 4))]
            for _ in range(count)
        ]
        write_dataset(root / "parts" / str(number), documents)
        sequences += [sequence for document in documents for sequence in document]
    return root / "parts", str(indexed.merge(root / "parts", root / "all")), sequences


@pytest.fixture(params=["folder", "unmapped folder", "pair", "drop-in"])
def data(request, stored):
    if "folder" in request.param:
        return open_data(stored[0], mmap=request.param == "folder")
    return open_data(stored[1]) if request.param == "pair" else IndexedDataset(stored[1])


def test_every_reader_meets_the_protocol(data, stored):
    sequences = stored[2]
    lengths = np.array(list(map(len, sequences)))
    offsets = np.random.default_rng(0).integers(0, lengths + 1)
    rows = data.read_pieces(range(len(sequences)), offsets, lengths - offsets, width=8, fill=-1)
    assert rows.tolist() == [[*ids[at:], *[-1] * 8][:8] for ids, at in zip(sequences, offsets, strict=True)]
    assert data.read_pieces([], [], [], width=3).shape == (0, 3)
    assert [ids.tolist() for ids in data.read_sequences(0, 30)] == sequences[:30]
    assert data.document_count == sum(index.document_count for index in data.indexes) == 345
    shard, number = data.locate_document(-1)
    assert data.shards[shard].document(number).tolist()[-1] == sequences[-1][-1]
    for twin in (pickle.loads(pickle.dumps(data)), copy.deepcopy(data)):
        assert twin.read_pieces([5], [0], [1], width=1).item() == sequences[5][0]


@pytest.mark.parametrize(
    "piece", [(-1, 0, 1), (10**6, 0, 1), (0, -1, 1), (0, 0, -1), (0, 0, 9), (0, 2**62, 2**62)]
)
def test_a_piece_that_does_not_exist_is_refused(data, piece):
    with pytest.raises((OptionError, IndexError)):
        data.read_pieces(*np.array([piece]).T, width=16)


def test_a_piece_that_is_wider_than_its_row_is_refused(data):
    with pytest.raises(OptionError, match="row of 1"):
        data.read_pieces([data.sequence_lengths.argmax()], [0], [2], width=1)


@pytest.mark.parametrize("pointer", [-2, 10, 2**62])
def test_a_damaged_pointer_never_leads_outside_its_shard(tmp_path, pointer):
    for name in "ab":
        write_dataset(tmp_path / name, [[[1]], [[2]], [[3, 4]], [[5, 6]]])
    with open(tmp_path / "b.idx", "r+b") as file:
        file.seek(34 + 4 * 4 + 2 * 8)
        file.write(np.int64(pointer).tobytes())
    with pytest.raises(FormatError, match="points outside its tokens"):
        open_data(tmp_path).read_pieces([6], [0], [2], width=2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (indexed.GPTDataset, {}),
        (indexed.PackedDataset, {}),
        (indexed.SpanCorruptionDataset, {"tokenizer": TOKENIZER}),
        (indexed.BERTDataset, {"tokenizer": TOKENIZER, "special_ids": {"cls": 1, "sep": 2, "mask": 3}}),
        (indexed.T5Dataset, {"tokenizer": TOKENIZER, "special_ids": {"bos": 1, "eos": 2}}),
    ],
)
def test_a_worker_reads_a_folder_like_its_merge_and_joins_no_column(stored, monkeypatch, kind, options):
    expected, pickled = (
        list(kind(stored[1], seq_length=16, **options)),
        pickle.dumps(kind(stored[0], seq_length=16, **options)),
    )
    for column in ("sequence_lengths", "document_indices"):
        monkeypatch.setattr(ShardedDataset, column, property(lambda _: pytest.fail("a column was joined")))
    np.testing.assert_equal(list(pickle.loads(pickled)), expected)
    assert len(kind(stored[0], seq_length=16, **options)) == len(expected)
