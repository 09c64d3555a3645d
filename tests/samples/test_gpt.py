import json
import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.datasets import gpt_dataset as megatron
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from torch.utils.data import DataLoader

import indexed
from indexed.errors import IndexedWarning, OptionError, TokenizerError
from indexed.samples.gpt import GPTDataset
from tests.datasets import write_dataset

MASK_OPTIONS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")


def oracle(prefix, *, seq_length, num_samples, seed, documents, extra_token, drop_last, eod, **masks):
    config = megatron.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_length,
        blend=([prefix], None),
        split="0,1,0",
        tokenizer=SimpleNamespace(vocab_size=100, eod=eod, unique_identifiers={}),
        add_extra_token_to_sequence=extra_token,
        drop_last_partial_validation_sequence=drop_last,
        **masks,
    )
    chosen = np.array(documents, np.int32)
    return megatron.GPTDataset(IndexedDataset(prefix), prefix, chosen, num_samples, Split.valid, config)


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in theirs:
        np.testing.assert_array_equal(np.asarray(ours[key]), np.asarray(theirs[key]), key, strict=True)


@pytest.mark.filterwarnings("ignore:reset_attention_mask does nothing")
@pytest.mark.parametrize("seed", range(150))
def test_indices_and_items_equal_megatrons(tmp_path, seed):
    rng = np.random.default_rng(seed)
    options = {name: bool(rng.integers(2)) for name in (*MASK_OPTIONS, "extra_token", "drop_last")}
    # Megatron fails if a partial sample ends on an empty sequence.
    shortest = 0 if options["drop_last"] or not options["extra_token"] else 1
    lengths = [*rng.integers(shortest, rng.choice([3, 12, 60]), rng.integers(2, 30)), 20]
    prefix = write_dataset(tmp_path / "data", [[rng.integers(0, 9, size) for size in lengths]])
    count = len(lengths)
    options |= {
        "seq_length": int(rng.integers(2, 18)),
        "num_samples": [None, int(rng.integers(1, 150)), int(rng.integers(1, 40)), 100_000][
            seed % 3 if seed else 3
        ],
        "seed": int(rng.integers(2**32)),
        "documents": [range(count), range(count // 2, count), [count - 1, *rng.integers(0, count, 5)]][
            seed // 3 % 3
        ],
        "eod": seed % 2,
    }
    ours, theirs = GPTDataset(prefix, **options), oracle(prefix, **options)
    assert len(ours) == len(theirs)
    for name in ("document_index", "sample_index", "shuffle_index"):
        np.testing.assert_array_equal(getattr(ours.windows, name), getattr(theirs, name), strict=True)
    chosen = [int(theirs.shuffle_index.argmax()), *rng.integers(0, len(ours), 12).tolist()]
    for index, batched in zip(chosen, ours.__getitems__(chosen), strict=True):
        # If Megatron's first item is padded, it goes on masking those positions in every other item.
        theirs.masks_and_position_ids_are_cached = False
        expected = theirs[index]
        assert_same(ours[index], expected)
        assert_same(batched, expected)
        _, sequences = theirs._query_document_sample_shuffle_indices(index)
        assert ours.windows.pieces(index)[:, 0].tolist() == sequences.tolist()


def in_stream_order(dataset):
    return dataset.__getitems__(np.argsort(dataset.windows.shuffle_index))


@pytest.fixture
def nine(tmp_path):
    return write_dataset(tmp_path / "nine", [[[5, 0, 6, 0, 7, 8, 9, 0, 4]]])


def test_padding_is_masked_by_position_whatever_was_fetched_before(nine):
    dataset = GPTDataset(nine, seq_length=5, drop_last=False)
    full, padded = np.argsort(dataset.windows.shuffle_index)
    for _ in range(2):
        short, whole = dataset[padded], dataset[full]
        assert (short["labels"].tolist(), short["loss_mask"].tolist()) == ([9, 0, 4, 0, 0], [1, 1, 1, 0, 0])
        assert (whole["labels"].tolist(), whole["loss_mask"].tolist()) == ([0, 6, 0, 7, 8], [1] * 5)
        assert whole["position_ids"].tolist() == [0, 1, 2, 3, 4]
        for array in (*short.values(), *whole.values()):
            array[:] = 77


def test_no_two_arrays_of_a_batch_share_memory(nine):
    arrays = [
        array for item in GPTDataset(nine, seq_length=4).__getitems__([0, 0]) for array in item.values()
    ]
    for number, array in enumerate(arrays):
        array[:] = number
    assert [set(array.tolist()) for array in arrays] == [{number} for number in range(8)]


@pytest.mark.parametrize("extra_token", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_boundaries_fall_where_the_sequence_changes(tmp_path, seed, extra_token):
    lengths = np.random.default_rng(seed).integers(1, 12, 20)
    prefix = write_dataset(tmp_path / "runs", [[[at + 1] * size for at, size in enumerate(lengths)]])
    options = {
        "seq_length": 7,
        "extra_token": extra_token,
        "drop_last": False,
        "inter_document_masking": True,
    }
    dataset = GPTDataset(prefix, **options)
    for index, item in enumerate(dataset.__getitems__(range(len(dataset)))):
        ids = [token for token in item["tokens"].tolist() if token]
        starts = [at for at, token in enumerate(ids) if at == 0 or token != ids[at - 1]]
        if extra_token and len(ids) < 7 and starts[-1] == len(ids) - 1 > 0:
            starts.pop()  # Megatron counts the last token of a padded sample as its extra one.
        sample = dataset.windows.shuffle_index[index]
        if not extra_token and sample and in_stream_order(dataset)[sample - 1]["tokens"][-1] != ids[0]:
            starts.insert(0, 0)  # Megatron starts such a sample with the empty end of the previous sequence.
        sizes = np.diff([*starts, 7])
        assert item["cu_seqlens"].tolist() == starts + [7] * (8 - len(starts))
        assert item["position_ids"].tolist() == [at for size in sizes for at in range(size)]
        assert item["max_seqlen"] == sizes.max()
        assert item["cu_seqlens"].dtype == item["max_seqlen"].dtype == np.int32
        assert_same(item, dataset[index])


def test_more_empty_sequences_than_boundaries_fit(tmp_path):
    prefix = write_dataset(tmp_path / "gaps", [[[1]] * 9 + [[]] * 300])
    items = list(GPTDataset(prefix, seq_length=4, inter_document_masking=True))
    assert [item["cu_seqlens"].tolist() for item in items] == [[0, 1, 2, 3, 4]] * 2


def test_the_dense_mask_is_made_only_on_request_and_its_size_is_announced(nine):
    assert list(GPTDataset(nine, seq_length=4)[0]) == ["tokens", "labels", "loss_mask", "position_ids"]
    with pytest.warns(IndexedWarning, match="4,096 MiB for every sample.*inter_document_masking"):
        GPTDataset(nine, seq_length=65_536, num_samples=1, create_attention_mask=True)
    with pytest.warns(IndexedWarning, match="does nothing"):
        GPTDataset(nine, seq_length=4, eod=0, reset_attention_mask=True)


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_data_loader(nine, context):
    dataset = GPTDataset(nine, seq_length=4, num_samples=20_000, inter_document_masking=True)
    dataset[0]
    assert len(pickle.dumps(dataset)) < 3000
    options = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        [batch] = DataLoader(dataset, batch_sampler=[[3, 1]], **options)
    assert_same({key: value[1] for key, value in batch.items()}, dataset[1])


def test_batches_honour_a_subclass(nine):
    class Numbered(GPTDataset):
        def __getitem__(self, index):
            return {**super().__getitem__(index), "number": index}

    assert [item["number"] for item in Numbered(nine, seq_length=4).__getitems__([1, 0])] == [1, 0]


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    (folder / "in.jsonl").write_text(f"{json.dumps({'text': 'abcdefghij'})}\n" * 30)
    indexed.preprocess(folder / "in.jsonl", folder / "out", tokenizer="bytes", append_eod=True, workers=1)
    return folder / "out_text_document"


def test_the_manifest_gives_the_eod(letters):
    item = in_stream_order(GPTDataset(letters, seq_length=13, eod_mask_loss=True, reset_position_ids=True))[0]
    assert item["loss_mask"].tolist() == [1] * 10 + [0, 1, 1]
    assert item["position_ids"].tolist() == [*range(11), 0, 1]


def test_fill_in_the_middle_depends_on_the_sample_alone(letters):
    options = {"seq_length": 33, "tokenizer": "bytes", "fim_tokens": list(b"PMS"), "fim_spm_rate": 0}
    dataset = GPTDataset(letters, fim_rate=1, inter_document_masking=True, **options)
    copy, items = pickle.loads(pickle.dumps(dataset)), list(dataset)
    for back, item in enumerate(copy.__getitems__(range(-1, -len(copy) - 1, -1)), 1):
        assert_same(item, items[-back])
    texts = [bytes(item["tokens"][:13].tolist()).decode() for item in items]
    assert len(set(texts)) > 5
    for text, item in zip(texts, items, strict=True):
        head, tail, gap = text.removeprefix("P").replace("M", "S").split("S")
        assert head + gap + tail == "abcdefghij"
        assert item["cu_seqlens"][:4].tolist() == [0, 14, 28, 33]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"eod_mask_loss": True}, OptionError, "pass eod="),
        ({"create_attention_mask": True, "inter_document_masking": True}, OptionError, "replaces"),
        ({"fim_rate": 0.5}, OptionError, "needs tokenizer="),
        ({"fim_rate": float("nan")}, OptionError, "probability"),
        ({"fim_rate": 0.5, "tokenizer": "bytes"}, TokenizerError, "no token '<fim_prefix>'"),
        ({"fim_rate": 0.5, "tokenizer": "bytes", "fim_tokens": [1, 2]}, OptionError, "three"),
    ],
)
def test_bad_options(nine, options, error, message):
    with pytest.raises(error, match=message):
        GPTDataset(nine, seq_length=4, **options)
