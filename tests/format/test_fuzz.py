"""Damaged and hostile indices, through the reader, verify and repair.

For a longer run: FUZZ_CASES=1000 pytest tests/format/test_fuzz.py
"""

import os
import random
import struct
import tracemalloc
from contextlib import suppress

import pytest

from indexed.audit.verifying.recovery import Hints
from indexed.audit.verifying.repair import repair
from indexed.audit.verifying.verify import verify
from indexed.errors import IndexedError
from indexed.format.reader import MMapIndexedDataset
from tests.audit.damage import DIALECTS, EOD, documents, files_of, preprocess, write_uncounted
from tests.format.files import contents, write_pair, write_tnt

CASES = int(os.environ.get("FUZZ_CASES", "20"))
EXTREMES = [0, 1, 2, -1, 33, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**61, 2**62, 2**63 - 1, -(2**63)]
WRITERS = {
    **DIALECTS,
    "tensors": lambda prefix, _: write_tnt(prefix, [[[1, 2], [3, 4]], [5], [[6]], []], doc_idx=[0, 2, 6]),
    "uncounted": write_uncounted,
    "manifest": lambda prefix, _: preprocess(prefix, ["ab", "", ["c", "de"]]),
}


def mutated(index, tokens, rng):
    index, is_tnt = bytearray(index), index.startswith(b"TNT")
    for _ in range(rng.choice([1, 1, 2, 4])):
        place, kind = rng.randrange(len(index) + 1), rng.randrange(8)
        if kind == 0:
            index[place : place + 1] = rng.randbytes(1)
        elif kind == 1:
            index[place:] = rng.randbytes(rng.choice([0, 0, 1, 8, 40]))
        elif kind == 2:
            tokens = tokens[: rng.randrange(len(tokens) + 1)] + rng.randbytes(rng.choice([0, 1, 8]))
        elif kind == 3:
            index[16 if is_tnt else 17 : 17 if is_tnt else 18] = [rng.randrange(12)]
        else:  # A whole field: one of the header's, or any.
            fields = range(16, 56, 8) if is_tnt else (18, 26)
            place = (
                rng.choice(fields) if kind == 4 else place - place % 8 if is_tnt else place - place % 4 + 2
            )
            old = int.from_bytes(index[place : place + 8], "little")
            value = rng.choice([*EXTREMES, old + 1, old - 1, old * 2, old + 2**62])
            index[place : place + 8] = struct.pack("<Q", value % 2**64)
    return bytes(index), tokens


def reads_of(data):
    yield lambda: (data[:], data.sizes, data.sequence_pointers, data.sequence_modes)
    for number in range(len(data)):
        yield lambda at=number: data[at]
        yield lambda at=number: data.get(at)
    for number in range(data.index.document_count):
        yield lambda at=number: data.document(at)


def is_readable(prefix, mmap):
    try:
        data = MMapIndexedDataset(prefix, mmap=mmap)
    except IndexedError as error:
        assert prefix in str(error)
        return False
    failures = 0
    for read in reads_of(data):
        try:
            read()
        except IndexedError:
            failures += 1
    return not failures


@pytest.mark.filterwarnings("ignore::indexed.errors.IndexedWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("writer", WRITERS)
def test_any_index_gives_data_or_our_error(tmp_path, writer, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Most of the time would go there.
    prefix, new = WRITERS[writer](tmp_path / "a", documents(4, sentences=2)), str(tmp_path / "new")
    sound = contents(prefix)
    tracemalloc.start()
    try:
        for case in range(CASES):
            rng = random.Random(f"{writer} {case}")
            write_pair(prefix, *mutated(*sound, rng))
            before, report = files_of(prefix), verify(prefix, vocab_size=rng.choice([None, EOD + 1]))
            assert is_readable(prefix, mmap=case % 2) or not report.sound, case
            assert writer != "manifest" or report.sound == (contents(prefix) == sound), case
            hints = Hints(rng.choice([None, EOD]), sequences_are_documents=rng.random() < 0.2)
            with suppress(IndexedError):
                repair(prefix, new, hints=hints, dtype=rng.choice([None, None, "uint16"]), force=True)
                assert before[".bin"].startswith(contents(new)[1]), case
                assert is_readable(new, mmap=True), case
            assert files_of(prefix) == before
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
