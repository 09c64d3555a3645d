"""`indexed verify`, with checksums and the range of ids, against only reading the same files.

The baseline is one thread that reads the .bin and the .idx from the page cache into one 1 MiB buffer, and
does nothing with the bytes. No storage is faster, so this is the hardest case for the ratio.
"""

from collections.abc import Iterator

from benchmarks.harness import Row, Setting, best_seconds, run_python, time_ratio
from benchmarks.preprocess import megabytes, run_tool
from indexed.audit.verifying.verify import verify

# The buffer starts a page: some CPUs copy several times as slowly into one that starts just after.
_READ = """
import mmap
buffer = mmap.mmap(-1, 1 << 20)
for ending in (".bin", ".idx"):
    with open({prefix!r} + ending, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""


def rows(setting: Setting) -> Iterator[Row]:
    run_tool(setting.large_corpus, setting.scratch / "o", "--append-eod")
    prefix = str(setting.scratch / "o_text_document")
    read, size = _READ.format(prefix=prefix), megabytes(setting.scratch / "o_text_document.bin")
    if not (report := verify(prefix)).sound or report.not_checked:
        raise RuntimeError(f"not every check ran and passed: {report}")
    times = best_seconds(lambda: exec(read), lambda: verify(prefix), rounds=setting.rounds)
    yield time_ratio(f"Verify {size}, against reading it from the page cache", *times, at_most=2)
    times = best_seconds(
        lambda: run_python("-c", read),
        lambda: run_python("-m", "indexed", "verify", prefix),
        rounds=setting.rounds,
    )
    yield time_ratio("The same, each as a whole Python process", *times, at_most=2)
