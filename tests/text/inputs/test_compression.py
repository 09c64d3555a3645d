import bz2
import gzip
import lzma
import tarfile

import pytest

from indexed.errors import InputError
from indexed.text.inputs import compression
from tests.text.inputs.samples import read, write

PACKERS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zst": compression.zstd.compress}


@pytest.mark.parametrize("read_bytes", [3, 1 << 16])
@pytest.mark.parametrize("ending", PACKERS)
def test_every_stream_is_read_or_the_file_is_refused(tmp_path, monkeypatch, ending, read_bytes):
    monkeypatch.setattr(compression, "_READ_BYTES", read_bytes)
    path = tmp_path / f"a.txt.{ending}"
    first, empty, second = map(PACKERS[ending], (b"a\nb", b"", b"c\nd\n"))
    for padding in [b""] if ending == "zst" else [b"", bytes(4), bytes(512)]:
        path.write_bytes(padding.join([first, empty, second, b""]))
        assert read(path) == ["a", "bc", "d"]
    for rest in [b"junk" + second, b"?" + second[1:], *(second[:end] for end in range(1, len(second)))]:
        path.write_bytes(first + rest)
        with pytest.raises(InputError, match="cut short or is not"):
            read(path)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz", "a.csv.gz"])
def test_a_tar_archive_is_named(tmp_path, name):
    with tarfile.open(tmp_path / name, "w" if name == "a.tar" else "w:gz") as archive:
        archive.add(write(tmp_path / "a.jsonl"), "web/a.jsonl")
    with pytest.raises(InputError, match="is a tar archive"):
        read(tmp_path / name)
