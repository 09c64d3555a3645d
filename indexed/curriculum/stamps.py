"""Which samples a result was measured on. A stamp beside it says so; DeepSpeed's own results have none."""

import json
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from indexed.curriculum.samples import BERTTexts, TrainingSamples, read_batch
from indexed.errors import IndexedWarning
from indexed.samples.blended import BlendedDataset
from indexed.samples.data import Data, array_digest
from indexed.samples.sentences import SentenceDataset
from indexed.samples.windows import Windows
from indexed.storage.array_cache import cache_folders
from indexed.storage.atomic import StrPath
from indexed.storage.cache import content_key
from indexed.storage.digests import file_digest

STAMP_NAME = "measured.stamp"
# Another seed, split or blend changes nearly all samples, so this many are enough to tell the order.
_PROBES = 128
_OPENING_TOKENS = 8


def _unwrapped(dataset: Any) -> Any:
    """What decides a dataset's samples, before any masking or fill-in-the-middle."""
    if isinstance(dataset, TrainingSamples):
        dataset = dataset.samples
    windows = getattr(dataset, "windows", None)
    return windows if isinstance(windows, Windows) else dataset


def _sources(dataset: Any) -> Iterator[Any]:
    dataset = _unwrapped(dataset)
    if isinstance(dataset, BlendedDataset):
        for child in dataset.datasets:
            yield from _sources(child)
    else:
        yield dataset


def _raw_tokens(dataset: Any, index: int) -> np.ndarray:
    dataset = _unwrapped(dataset)
    if isinstance(dataset, BlendedDataset):
        owner, number = dataset.locate(index)
        return _raw_tokens(dataset.datasets[owner], number)
    if isinstance(dataset, Windows):
        return dataset.read(index)[: dataset.seq_length]
    first, end, _ = dataset.sample_index[index].tolist()
    return np.concatenate([dataset.data[number] for number in range(first, end)])


def _content_of(data: Data) -> str:
    folders = cache_folders(None, data.path_prefix)
    files = [file for shard in data.shards for file in (shard.index.idx, shard.index.bin)]
    return content_key([file_digest(file, folders) for file in files])


def _served_tokens(item: Any) -> np.ndarray | None:
    """An item's row of ids. None if it has none, or if it is masked, which changes the ids."""
    if not isinstance(item, dict) or "padding_mask" in item:
        return None
    row = np.asarray(item.get("text", item.get("tokens")))
    return row if row.ndim == 1 and row.dtype.kind in "iu" else None


def _contains(row: np.ndarray, run: list[int]) -> bool:
    if len(row) < len(run):
        return row.tolist() == run[: len(row)]
    return bool((np.lib.stride_tricks.sliding_window_view(row, len(run)) == run).all(axis=1).any())


class SampleIdentity:
    """A dataset's samples, known by their content, whichever class serves them and wherever they lie."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._probes = np.linspace(0, len(dataset) - 1, _PROBES, dtype=np.int64).tolist()
        self._sources = list(_sources(dataset))
        self._is_ours = all(isinstance(one, Windows | BERTTexts | SentenceDataset) for one in self._sources)
        self.class_name = type(dataset).__name__

    def input_files(self) -> set[str]:
        """The token files that the dataset reads, as far as it shows them."""
        opened = [getattr(one, "data", one) for one in self._sources]
        shards = [shard for data in opened if isinstance(data, Data) for shard in data.shards]
        return {file.path for shard in shards for file in (shard.index.bin, shard.index.idx)}

    @cached_property
    def class_key(self) -> str:
        """Comparable only between datasets of one class. It is all that the stamps of 0.1.0 have."""
        count = len(self._dataset)
        batch = read_batch(self._dataset, np.linspace(0, count - 1, 8, dtype=np.int64))
        text = batch.get("text") if isinstance(batch, dict) else batch
        tokens = array_digest(text) if isinstance(text, np.ndarray) and text.dtype.kind in "iu" else None
        return content_key([getattr(self._dataset, "fingerprint", None), count, tokens])

    @cached_property
    def _rows(self) -> list[np.ndarray]:
        """The probes' tokens. Empty if the dataset does not show them."""
        if self._is_ours:
            return [_raw_tokens(self._dataset, index) for index in self._probes]
        rows = []
        for index in self._probes:
            if (row := _served_tokens(self._dataset[index])) is None:
                return []
            rows.append(row)
        return rows

    @cached_property
    def record(self) -> dict[str, Any]:
        """For a stamp. `tokens` covers every token of the data, and `order` the probes in full."""
        record: dict[str, Any] = {"openings": [row[:_OPENING_TOKENS].tolist() for row in self._rows]}
        if self._is_ours:
            opened = [one.data for one in self._sources]
            # A hash of tokens in a bucket would download them all.
            if not any(index.is_remote for data in opened for index in data.indexes):
                record["tokens"] = content_key(sorted(set(map(_content_of, opened))))
            record["order"] = content_key([array_digest(row.astype(np.int64)) for row in self._rows])
        return record

    def contradicts(self, record: dict[str, Any]) -> bool:
        """Whether `record` is that of other samples."""
        if self._is_ours and "order" in record:
            shared = {"tokens", "order"} & record.keys() & self.record.keys()
            return any(record[name] != self.record[name] for name in shared)
        if not (self._rows and record.get("openings")):
            return False
        # Another class may add, cut or move tokens. The same sample still holds its first few, mostly.
        found = [_contains(row, run) for row, run in zip(self._rows, record["openings"], strict=False)]
        return sum(found) < len(found) / 2


def _numbers_digest(numbers: np.ndarray) -> str:
    return array_digest(numbers.astype(np.int64, copy=False))


def result_stamp(numbers: np.ndarray, identity: SampleIdentity) -> bytes:
    """`numbers` are the ranking or the sum. They tie the stamp to the result, should DeepSpeed replace it."""
    subject = [identity.class_name, _numbers_digest(numbers)]
    stamp = {"version": 1, "subject": subject, "data": identity.class_key, "samples": identity.record}
    return json.dumps(stamp).encode()


def read_stamp(result: StrPath) -> bytes | None:
    try:
        return Path(result).with_name(STAMP_NAME).read_bytes()
    except FileNotFoundError:
        return None


def is_of_other_samples(
    result: StrPath, stamp: bytes | None, numbers: np.ndarray, identity: SampleIdentity
) -> bool:
    """Whether the file `result`, which holds `numbers`, is known to be of other samples."""
    if stamp is None:
        return False
    try:
        fields = dict(json.loads(stamp))
        class_name, digest = fields["subject"]
        record = dict(fields.get("samples", {}))
    except (ValueError, TypeError, KeyError):
        return _unchecked(result, "is damaged")
    if digest != _numbers_digest(numbers):
        return _unchecked(result, "belongs to an earlier result")
    if class_name == identity.class_name:
        return fields.get("data") != identity.class_key or identity.contradicts(record)
    if not record:
        return _unchecked(result, f"is from release 0.1.0, and can only be compared with a {class_name}")
    return identity.contradicts(record)


def _unchecked(result: StrPath, reason: str) -> bool:
    message = f"{result} may be of other samples, as the {STAMP_NAME} beside it {reason}: analyze again"
    warnings.warn(message, IndexedWarning, stacklevel=3)
    return False
