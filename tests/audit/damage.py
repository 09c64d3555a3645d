"""Sound datasets in every dialect, and the ways in which their writers and copies went wrong."""

import json
import os
import random
import struct
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest

import indexed
from indexed.pipeline.recipes import base as recipe
from tests.commands import write_jsonl
from tests.format.files import longs, write_mmap, write_pair, write_tnt

EOD = 256  # That of the `bytes` tokenizer.
_made = {}


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a small dataset cross the edges of every kind of block."""
    for name, size in [
        ("damaged_files.BLOCK_ITEMS", 3),
        ("damaged_files.WINDOW_TOKENS", 16),
        ("uncounted_eods._STEP_DOCUMENTS", 2),
        ("token_checks._READ_BYTES", 32),
        ("token_checks._UNCHECKED_RANGE_BYTES", 64),
    ]:
        monkeypatch.setattr(f"indexed.audit.verifying.{name}", size)


def documents(count=20, *, sentences=1, seed=0, eod=True, empty=()):
    rng = random.Random(seed)
    made = [
        [[rng.randrange(1, 200) for _ in range(rng.randint(1, 6))] for _ in range(rng.randint(1, sentences))]
        for _ in range(count)
    ]
    for document in made:
        document[-1] += [EOD] * eod
    return [[] if number in empty else document for number, document in enumerate(made)]


def sequences_of(made):
    return [sequence for document in made for sequence in document]


def ends_of(made):
    return list(accumulate(map(len, made), initial=0))


def _multimodal(prefix, made):
    write_mmap(prefix, sequences_of(made), doc_idx=ends_of(made))
    with open(f"{prefix}.idx", "ab") as index:
        index.write(bytes(number % 3 for number in range(len(sequences_of(made)))))
    return str(prefix)


def _mapped(**options):
    return lambda prefix, made: write_mmap(prefix, sequences_of(made), **{"doc_idx": ends_of(made)} | options)


DIALECTS = {
    "megatron": _mapped(),
    "int32": _mapped(dtype="i4", code=4),
    "deepspeed": _mapped(code=6),
    "multimodal": _multimodal,
    "fairseq": _mapped(doc_idx=None, dtype="u4", code=9),
    "tnt": lambda prefix, made: write_tnt(prefix, sequences_of(made), doc_idx=ends_of(made)),
    "fairseq-tnt": lambda prefix, made: write_tnt(prefix, sequences_of(made), doc_idx=None),
}
write = DIALECTS["megatron"]


def write_index(prefix, lengths, pointers, ends):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(ends))
    Path(f"{prefix}.idx").write_bytes(
        header + np.array(lengths, "<i4").tobytes() + longs(pointers) + longs(ends)
    )


def write_uncounted(prefix, made, *, counted=(), ends=None):
    """As the older tool wrote them. The documents in `counted` came from a sound part of a merge."""
    lengths = []
    for number, document in enumerate(made):
        lengths += map(len, document)
        if document and number not in counted:
            lengths[-1] -= 1
    write_pair(prefix, b"", np.concatenate(sequences_of(made)).astype("u2").tobytes())
    write_index(prefix, lengths, 2 * np.cumsum([0, *lengths[:-1]]), ends or ends_of(made))
    return str(prefix)


# How each writer came by its pointers, from int32 lengths of uint16 tokens.
WRAPS = {
    "signed sum": lambda lengths: np.cumsum(lengths * 2, dtype=np.int32),
    "unsigned sum": lambda lengths: np.cumsum(lengths * 2, dtype=np.uint32),
    "product alone": lambda lengths: np.cumsum(lengths * 2, dtype=np.int64),
    "sum of tokens": lambda lengths: np.cumsum(lengths, dtype=np.int32).astype(np.int64) * 2,
    "none": lambda lengths: np.cumsum(lengths.astype(np.int64) * 2),
}


def write_sparse(prefix, lengths, wrap):
    pointers = [0, *WRAPS[wrap](np.array(lengths, np.int32)).tolist()[:-1]]
    write_index(prefix, lengths, pointers, range(len(lengths) + 1))
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * sum(lengths))
    return str(prefix)


def preprocess(prefix, texts, **options):
    """A dataset with a manifest. Each is made only once, since a worker takes long to start."""
    key = repr((texts, options, recipe.FAST_UNIT_BYTES))
    if key not in _made:
        source = write_jsonl(Path(f"{prefix}.jsonl"), texts)
        options = {"tokenizer": "bytes", "append_eod": True, "workers": 1} | options
        made = indexed.preprocess(source, prefix, **options).datasets[0].prefix
        _made[key] = made.removeprefix(str(prefix)), files_of(made)
    suffix, files = _made[key]
    for ending, content in files.items():
        Path(f"{prefix}{suffix}{ending}").write_bytes(content)
    return f"{prefix}{suffix}"


def texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abc ", k=rng.randint(1, 40))) for _ in range(count)]


def write_masked(prefix, made):
    """Tokens and their loss mask, without manifests."""
    bits = [[token % 2 for token in sequence] for sequence in sequences_of(made)]
    write_mmap(f"{prefix}_loss_mask", bits, dtype="u1", code=1, doc_idx=ends_of(made))
    return write(prefix, made)


def preprocess_chats(prefix, count=6):
    from tests import models

    chats = [
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": each}] for each in texts(count)
    ]
    source = write_jsonl(Path(f"{prefix}.jsonl"), chats, "m")
    options = {"tokenizer": models.folder(models.SMOL), "chat_key": "m", "workers": 1, "engine": "reference"}
    return indexed.preprocess(source, prefix, **options).datasets[0].prefix


def cut(path, count):
    os.truncate(path, os.path.getsize(path) - count)


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def drop_document_index(prefix):
    index = Path(f"{prefix}.idx").read_bytes()
    count = struct.unpack_from("<Q", index, 18)[0]
    Path(f"{prefix}.idx").write_bytes(index[:26] + longs([1]) + index[34 : 34 + 12 * count + 8])


def edit_manifest(prefix, change):
    path = Path(f"{prefix}.manifest")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def files_of(prefix):
    """Each file of a dataset and of its mask, by what follows the prefix."""
    endings = (".bin", ".idx", ".manifest", ".origins")
    names = [mask + ending for mask in ("", "_loss_mask") for ending in endings]
    return {name: path.read_bytes() for name in names if (path := Path(f"{prefix}{name}")).exists()}
