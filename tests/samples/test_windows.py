import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import indexed
from indexed.errors import FormatError, OptionError
from indexed.order.gpt import build_indices
from indexed.samples.gpt_reader import WindowReader
from indexed.samples.windows import Windows
from tests.datasets import write_dataset
from tests.format.files import patch_index

SEQUENCES = [[10, 11, 12], [20, 21, 22, 23, 24], [30, 31], [40, 41, 42, 43]]
NAMES = ("document_index", "sample_index", "shuffle_index")


@pytest.fixture
def tiny(tmp_path):
    return write_dataset(tmp_path / "tiny", [[sequence] for sequence in SEQUENCES])


def everything(windows):
    return windows.read_many(range(len(windows))).tolist()


def test_the_example_in_the_docs(tiny):
    windows = Windows(tiny, seq_length=4, seed=48)
    assert windows.document_index.tolist() == [2, 3, 1, 0]
    assert windows.sample_index.tolist() == [[0, 0], [1, 2], [2, 2], [3, 1]]
    assert windows.shuffle_index.tolist() == [1, 2, 0]
    assert windows.read(0).tolist() == [42, 43, 20, 21, 22]
    assert windows.pieces(0).tolist() == [[3, 2, 2], [1, 0, 3]]


def test_every_kind_of_storage_gives_the_same_windows(tiny, tmp_path):
    options = {"seq_length": 3, "num_samples": 20, "drop_last": False}
    mapped = Windows(tiny, **options)
    shards = [write_dataset(tmp_path / f"part{at}", [SEQUENCES[at : at + 2]]) for at in (0, 2)]
    wide = write_dataset(tmp_path / "wide", [SEQUENCES], np.int32)
    for data in (shards, wide, indexed.MMapIndexedDataset(tiny, mmap=False)):
        assert everything(pickle.loads(pickle.dumps(Windows(data, **options)))) == everything(mapped)
    lengths = mapped.data.sequence_lengths
    foreign = SimpleNamespace(sequence_lengths=lengths, get=lambda at, start, n: SEQUENCES[at][start:][:n])
    widened = build_indices(lengths, range(4), mapped.epochs, seq_length=3, seed=1234, limit=1)
    reader = WindowReader(foreign, widened, seq_length=3, extra_token=True)
    assert reader.batch(range(len(mapped))).tokens.tolist() == everything(mapped)


def test_per_epoch_shuffling_shows_every_document_before_any_repeats(tmp_path):
    prefix = write_dataset(tmp_path / "ten", [[[number] * 4] for number in range(10)])

    def epochs(**options):
        windows = Windows(prefix, seq_length=4, num_samples=30, extra_token=False, **options)
        return windows.read_many(range(30))[:, 0].reshape(3, 10)

    assert len(set(epochs()[0])) < 10
    apart = epochs(shuffle_each_epoch=True)
    assert np.sort(apart).tolist() == [list(range(10))] * 3
    assert len(set(map(tuple, apart))) == 3


@pytest.mark.parametrize("extra_token", [True, False])
def test_empty_sequences_anywhere_lose_no_token(tmp_path, extra_token):
    prefix = write_dataset(tmp_path / "gaps", [[[], [1, 2, 3], [], [], [4, 5, 6, 7], []]])
    for seed in range(12):
        windows = Windows(prefix, seq_length=4, seed=seed, drop_last=False, extra_token=extra_token)
        rows = windows.read_many(np.argsort(windows.shuffle_index))
        assert rows[:, :4].ravel().tolist() in ([1, 2, 3, 4, 5, 6, 7, 0], [4, 5, 6, 7, 1, 2, 3, 0])


def test_the_cache_is_reused_but_never_for_other_data_or_options(tiny, tmp_path, monkeypatch):
    changes = [{}, {"seed": 1}, {"seq_length": 3}, {"num_samples": 9}, {"documents": range(3)}]
    changes += [{"documents": [0, 1]}, {"documents": [1, 0]}, {"extra_token": False}, {"drop_last": False}]
    changes += [{"shuffle_each_epoch": True}, {"exact_epochs": 2}]
    prints = {Windows(tiny, **{"seq_length": 4, **change}).fingerprint for change in changes}
    assert len(prints) == len(changes)
    other_node = Windows(tiny, seq_length=4, cache_dir=tmp_path / "elsewhere")
    with monkeypatch.context() as patch:
        patch.setattr("indexed.samples.windows.build_indices", None)
        assert everything(Windows(tiny, seq_length=4)) == everything(other_node)
    write_dataset(tiny, [[range(5)]])
    assert everything(Windows(tiny, seq_length=4)) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("name", NAMES)
def test_damaged_indices_are_reported_and_never_followed(tiny, name):
    windows = Windows(tiny, seq_length=4)
    for at in range(getattr(windows, name).size):
        for value in (-1, -(2**31), 99, 2**31 - 1):
            arrays = {key: getattr(windows, key).copy() for key in NAMES}
            arrays[name].flat[at] = np.array(value).astype(arrays[name].dtype)
            with pytest.raises(FormatError, match="delete the cached indices"):
                WindowReader(windows.data, arrays, seq_length=4, extra_token=True).batch(range(3))


@pytest.mark.parametrize("pointer", [-2, 26, 2**63 - 1])
def test_a_damaged_pointer_is_reported_and_never_followed(tiny, pointer):
    patch_index(tiny, 34 + 4 * 4 + 8, pointer)
    with pytest.raises(FormatError, match="damaged"):
        everything(Windows(tiny, seq_length=4))


def test_sample_numbers(tiny):
    windows = Windows(tiny, seq_length=4)
    assert windows.read(-1).tolist() == windows.read(np.uint8(2)).tolist()
    assert windows.read_many([]).shape == (0, 5)
    for number in (3, -4, 2**70):
        with pytest.raises(IndexError, match=f"no sample {number} among 3"):
            windows.read_many([0, number])
    with pytest.raises(TypeError):
        windows.read(1.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": range(0), "num_samples": 5}, "larger share"),
        ({"documents": []}, "larger share"),
        ({"documents": range(5)}, "names 4"),
        ({"documents": [1, -1]}, "names -1"),
        ({"documents": [0.5]}, "whole numbers"),
        ({"seq_length": 14}, "14 tokens, too few"),
        ({"seq_length": 0}, "seq_length"),
        ({"num_samples": -1}, "num_samples"),
        ({"seed": 2**32}, "seed"),
    ],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(OptionError, match=message):
        Windows(tiny, **{"seq_length": 4, **options})


def test_only_empty_sequences_fail_at_once(tmp_path):
    with pytest.raises(OptionError, match="no tokens"):
        Windows(write_dataset(tmp_path / "hollow", [[[], [1]]]), seq_length=4, num_samples=1, documents=[0])


def test_kernels_need_no_compiler_and_nowhere_to_write(tiny, tmp_path):
    package, blocked = tmp_path / "site" / "indexed", tmp_path / "blocked"
    shutil.copytree(Path(indexed.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but a file where a folder must go stops everyone.
    for obstacle in (blocked, *(path.with_name("__pycache__") for path in package.rglob("__init__.py"))):
        obstacle.touch()
    script = f"""
import sys
from indexed.samples.gpt import GPTDataset
print("numba" in sys.modules or "torch" in sys.modules)
print(GPTDataset({tiny!r}, seq_length=4, num_samples=50_000, cache_dir={str(blocked)!r})[0]["tokens"])
from indexed.rng.legacy_kernels import shuffle_with_twister as used
print(len(used.signatures), used.stats.cache_path)
"""
    environment = {**os.environ, "PATH": "", "PYTHONPATH": str(package.parent)}
    environment |= dict.fromkeys(
        ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "INDEXED_CACHE_DIR"), str(blocked)
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, cwd=package.parent, text=True
    )
    expected = Windows(tiny, seq_length=4, num_samples=50_000).read(0)[:4]
    assert output.splitlines() == ["False", str(expected), "1 None"]
