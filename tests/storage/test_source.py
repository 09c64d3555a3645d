import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from indexed.errors import FormatError
from indexed.storage.source import MAX_OPEN_FILES, LocalFile


def local_file(path, data=b"0123456789"):
    path.write_bytes(data)
    return LocalFile(str(path))


def test_reads_are_exact_or_refused(tmp_path):
    file = local_file(tmp_path / "a")
    assert (bytes(file.read(2, 3)), bytes(file.read(10, 0))) == (b"234", b"")
    for offset, count in ((8, 3), (-1, 1), (0, -1), (0, 2**60)):
        with pytest.raises(FormatError, match="has 10 bytes"):
            file.read(offset, count)


def test_a_map_is_read_only_and_holds_no_descriptor(tmp_path):
    before = len(os.listdir("/dev/fd"))
    mapped = local_file(tmp_path / "a").mapped()
    assert len(os.listdir("/dev/fd")) <= before
    assert bytes(mapped) == b"0123456789"
    with pytest.raises(ValueError, match="read-only"):
        mapped[0] = 1
    assert local_file(tmp_path / "empty", b"").mapped().size == 0


def test_a_file_rewritten_in_place_is_refused(tmp_path):
    file = local_file(tmp_path / "a")
    file.read(0, 1)
    (tmp_path / "a").write_bytes(b"something longer")
    with pytest.raises(FormatError, match="changed"):
        file.read(0, 1)


def test_threads_share_the_pool(tmp_path):
    files = [local_file(tmp_path / str(n), bytes([n])) for n in range(2 * MAX_OPEN_FILES)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda file: file.read(0, 1)[0], files * 20)) == list(range(len(files))) * 20


@pytest.mark.parametrize("kernel_bytes", [0, 3])
def test_copying_goes_on_where_the_kernel_stops(tmp_path, monkeypatch, kernel_bytes):
    def copy_some(source, target, count, offset):
        if offset >= kernel_bytes:
            raise OSError(errno.EXDEV, "another file system")
        return os.write(target, os.pread(source, 1, offset))

    monkeypatch.setattr(os, "copy_file_range", copy_some, raising=False)
    with open(tmp_path / "copy", "wb") as output:
        output.write(b"<")
        local_file(tmp_path / "a").copy_to(output, 8)
        output.write(b">")
    assert (tmp_path / "copy").read_bytes() == b"<01234567>"
