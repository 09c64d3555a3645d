"""After a kill at any moment, the same command goes on and ends with the same bytes."""

import errno
import gzip
import json
import os
import random
import sys
from pathlib import Path

import pytest

import indexed
from indexed.errors import InputError, OutputExistsError
from indexed.format.manifest import read_manifest
from tests.commands import pair_bytes, run, stored_texts, write_jsonl

KEYS = ["text", "title"]

# Kills the parent just before its Nth step that changes a file, or counts those steps.
KILLED_RUN = """
import os, signal, sys
import indexed
from indexed.pipeline import journal
from indexed.pipeline.recipes import base as recipe

recipe.SLOW_UNIT_BYTES = 500
left = int(sys.argv[1])

def deadly(function):
    def step(*args, **options):
        global left
        if (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **options)
    return step

for name in ("replace", "rename", "unlink", "rmdir", "mkdir", "truncate"):
    setattr(os, name, deadly(getattr(os, name)))
journal.JournalWriter.append = deadly(journal.JournalWriter.append)
indexed.preprocess("in", "out/o", tokenizer="bytes", json_keys=["text", "title"], workers=1, force=True)
print(-left)
"""


@pytest.fixture
def expected(tmp_path, monkeypatch, small_units):
    monkeypatch.chdir(tmp_path)
    lines = "".join(json.dumps({"text": f"text {n}" * (n % 5), "title": str(n)}) + "\n" for n in range(60))
    os.mkdir("in")
    Path("in/a.jsonl").write_text(lines)
    Path("in/b.jsonl.gz").write_bytes(
        gzip.compress(lines.upper().replace('"TEXT"', '"text"').replace("TITLE", "title").encode())
    )
    build("whole/o")
    return datasets("whole")


def build(prefix="out/o", **options):
    return indexed.preprocess(
        "in", prefix, **{"tokenizer": "bytes", "json_keys": KEYS, "workers": 1, **options}
    )


def datasets(folder="out"):
    return [
        (pair_bytes(f"{folder}/o_{key}_document"), read_manifest(f"{folder}/o_{key}_document"))
        for key in KEYS
    ]


def interrupted(documents, **options):
    def stop(progress):
        if progress.documents >= documents:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(progress=stop, **options)


def first_progress(**options):
    seen = []
    build(progress=seen.append, **options)
    return seen[0].documents


def test_real_kills_throughout_a_job(expected):
    """tests/test_interruptions.py has kills at more steps, without the cost of processes."""
    steps = int(run(sys.executable, "-c", KILLED_RUN, 0).stdout)
    assert steps > 30
    old = write_jsonl(Path("old.jsonl"), [])
    old.write_text('{"text": "old", "title": "old"}')
    rng = random.Random(0)
    for step in range(1, steps + 1, 13):
        indexed.preprocess(old, "out/o", tokenizer="bytes", json_keys=KEYS, workers=1, force=True)
        # Now and then the resumed run is killed too.
        for kill_at in [step] + [rng.randint(1, 12)] * (step % 4 == 0):
            assert run(sys.executable, "-c", KILLED_RUN, kill_at).returncode in (-9, 0)
            for key, (new, _) in zip(KEYS, expected, strict=True):
                if os.path.exists(f"out/o_{key}_document.idx"):
                    prefix = f"out/o_{key}_document"
                    assert pair_bytes(prefix) == new or stored_texts(prefix) == ["old"]
        build(force=True)
        assert datasets() == expected, step
        assert len(os.listdir("out")) == 6, step


def test_a_kill_while_publishing_needs_no_force_and_no_new_work(expected, monkeypatch):
    replace = os.replace

    def fail_at_the_index(staged, final):
        if str(final).endswith("title_document.idx"):
            raise KeyboardInterrupt
        replace(staged, final)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", fail_at_the_index)
        build()
    assert build().bytes_read == 0
    assert datasets() == expected


@pytest.mark.parametrize("documents", [20, 90])
def test_work_is_kept_inside_a_file_also_with_other_workers(expected, documents):
    interrupted(documents)
    assert documents <= first_progress(workers=2) < 120
    assert datasets() == expected


@pytest.mark.parametrize("name", ["journal", "0.tokens", "1.tokens"])
def test_what_a_power_cut_lost_is_done_again(expected, name):
    interrupted(90)
    (path,) = Path("out/o.partial").glob(f"*/{name}")
    (path.parent / "synced").unlink(missing_ok=True)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + bytes(20) + content[len(content) // 2 + 20 :])
    assert 0 < first_progress() < 90
    assert datasets() == expected


def test_changes_are_refused_by_name(expected):
    interrupted(20)
    with pytest.raises(OutputExistsError, match="append_eod was False"):
        build(append_eod=True)
    with pytest.raises(OutputExistsError, match="the tokenizer differs"):
        build(tokenizer=indexed.load_tokenizer("bytes", add_bos=True))
    os.utime("in/b.jsonl.gz", (1, 1))
    with pytest.raises(OutputExistsError, match=r"b\.jsonl\.gz has changed"):
        build()
    assert first_progress(force=True) == 0


def test_after_a_bad_record_only_the_mended_file_is_done_again(expected):
    good = Path("in/b.jsonl.gz").read_bytes()
    Path("in/b.jsonl.gz").write_bytes(good + gzip.compress(b"{\n"))
    with pytest.raises(InputError):
        build()
    with pytest.raises(InputError):
        build("skip/o")
    with pytest.raises(OutputExistsError, match="append_eod was False"):
        build("skip/o", on_error="skip", append_eod=True)
    with pytest.raises(OutputExistsError, match=r"b\.jsonl\.gz was .*a\.jsonl"):
        indexed.preprocess("in/b.jsonl.gz", "skip/o", tokenizer="bytes", json_keys=KEYS)
    assert first_progress(prefix="skip/o", on_error="skip") > 100

    Path("in/b.jsonl.gz").write_bytes(good)
    assert first_progress() == 60
    assert (
        [files for files, _ in datasets()]
        == [files for files, _ in datasets("skip")]
        == [files for files, _ in expected]
    )


def test_a_second_run_is_refused_while_the_first_goes_on(expected):
    def compete(progress):
        with pytest.raises(OutputExistsError, match="another run"):
            build(force=True)

    build(progress=compete)
    assert datasets() == expected


@pytest.mark.parametrize("same_job", [True, False])
def test_without_locks_the_later_run_wins_whole(expected, monkeypatch, same_job):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    def compete(progress):
        if progress.documents >= 20 and not os.path.exists("out/o_text_document.idx"):
            build(force=True)

    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.raises(OutputExistsError, match="taken over"):
        build(progress=compete, append_eod=not same_job)
    assert datasets() == expected
