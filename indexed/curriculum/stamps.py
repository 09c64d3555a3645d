"""Which samples a metric's result files were measured on. DeepSpeed's own results do not say."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from indexed.curriculum.samples import read_batch
from indexed.samples.data import array_digest
from indexed.storage.atomic import StrPath, atomic_write
from indexed.storage.cache import content_key


def describe_data(dataset: Any) -> str:
    """A fingerprint covers the order alone, so some of the tokens are added."""
    count = len(dataset)
    batch = read_batch(dataset, np.linspace(0, count - 1, 8, dtype=np.int64))
    text = batch.get("text") if isinstance(batch, dict) else batch
    tokens = array_digest(text) if isinstance(text, np.ndarray) and text.dtype.kind in "iu" else None
    return content_key([getattr(dataset, "fingerprint", None), count, tokens])


def _path(result: StrPath) -> Path:
    return Path(result).with_name("measured.stamp")


def _subject(dataset: Any, numbers: np.ndarray) -> list[str]:
    """Another class may serve the same samples under another fingerprint, so only like is compared."""
    return [type(dataset).__name__, array_digest(numbers.astype(np.int64, copy=False))]


def write_stamp(result: StrPath, numbers: np.ndarray, dataset: Any) -> None:
    """`numbers` are those of the file `result`. They tie the stamp to it, should DeepSpeed replace it."""
    stamp = {"version": 1, "subject": _subject(dataset, numbers), "data": describe_data(dataset)}
    with atomic_write(_path(result)) as file:
        file.write(json.dumps(stamp).encode())


def is_of_other_data(result: StrPath, numbers: np.ndarray, dataset: Any) -> bool:
    stamp: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):
        stamp = dict(json.loads(_path(result).read_bytes()))
    return stamp.get("subject") == _subject(dataset, numbers) and stamp.get("data") != describe_data(dataset)
