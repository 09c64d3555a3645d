"""A run that fails ends promptly, leaves no process, and leaves nothing that looks finished."""

import os
import resource
import signal
import subprocess

import psutil
import pytest

import indexed
from indexed.errors import InputError, OutputExistsError, TokenizerError, WorkerError
from indexed.text.engines import EngineChoice, EngineMismatchError
from tests.commands import PREPROCESS, pair_bytes, run, stored_texts, wait_until, write_jsonl


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def running(tmp_path):
    """A job that has started its workers, and is waiting for more input from a pipe."""
    os.mkfifo(tmp_path / "in.txt")
    command = [*PREPROCESS, "--input", "in.txt", "--tokenizer", "bytes", "--workers", "2"]
    job = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True)
    with job, open(tmp_path / "in.txt", "wb", buffering=0) as pipe:
        pipe.write(b"some text\n" * 300_000)
        workers = wait_until(psutil.Process(job.pid).children)
        yield job, workers
        job.kill()
    wait_until(lambda: all(map(is_gone, workers)), seconds=10)
    # A killed parent cannot remove its hidden staging folder. The next run does that.
    hidden = [".in_text_document.writing"] if job.returncode == -signal.SIGKILL else []
    assert [path.name for path in tmp_path.glob("*_document*")] == hidden


def test_a_killed_worker(running):
    job, workers = running
    workers[0].kill()
    assert job.wait(20) == 1
    assert job.stderr.read().splitlines()[-1].startswith(f"error: worker process {workers[0].pid} was killed")


def test_ctrl_c(running):
    job, _ = running
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(20) == 130
    assert "Traceback" not in job.stderr.read()


def test_workers_do_not_outlive_a_killed_parent(running):
    job, workers = running
    job.kill()
    assert wait_until(lambda: all(map(is_gone, workers)), seconds=20)


def test_a_full_disk_keeps_the_earlier_dataset(tmp_path):
    indexed.preprocess(write_jsonl(tmp_path / "a.jsonl", ["old"]), tmp_path / "a", tokenizer="bytes")
    write_jsonl(tmp_path / "a.jsonl", ["x" * 1000] * 2000)

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    result = run(
        *PREPROCESS,
        "--input",
        "a.jsonl",
        "--tokenizer",
        "bytes",
        "--force",
        cwd=tmp_path,
        preexec_fn=small_disk,
    )

    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert "Traceback" not in result.stderr
    assert stored_texts(tmp_path / "a_text_document") == ["old"]


def test_a_mismatch_of_engines_names_the_line_and_is_never_skipped(tmp_path, small_units, monkeypatch):
    class Suspicious(EngineChoice):
        def start(self, **options):
            encoder = super().start(**options)
            honest = encoder.encode

            def encode(texts, dtype=None):
                if "odd" in texts:
                    raise EngineMismatchError("use the reference", texts.index("odd"))
                return honest(texts, dtype)

            encoder.encode = encode
            return encoder

    monkeypatch.setattr(
        "indexed.pipeline.preprocess.choose_engine", lambda tokenizer, _: Suspicious(tokenizer)
    )
    source = write_jsonl(tmp_path / "a.jsonl", [["a", "b"]] * 70 + [["a", "odd"], "c"])
    with pytest.raises(TokenizerError, match=r"a\.jsonl:71: use the reference"):
        indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", on_error="skip")
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_only_a_large_record_is_blamed_for_a_lack_of_memory(tmp_path, monkeypatch):
    class Starved(EngineChoice):
        def start(self, **options):
            encoder = super().start(**options)
            honest = encoder.encode

            def encode(texts, dtype=None):
                if any("!" in text for text in texts):
                    raise MemoryError
                return honest(texts, dtype)

            encoder.encode = encode
            return encoder

    monkeypatch.setattr("indexed.pipeline.preprocess.choose_engine", lambda tokenizer, _: Starved(tokenizer))
    source = write_jsonl(tmp_path / "a.jsonl", ["a", "!" * 2_000_000, "b"])
    with pytest.raises(InputError, match=r"a\.jsonl:2: not enough memory .* 2,000,000 characters"):
        indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", workers=1)
    indexed.preprocess(source, tmp_path / "p", tokenizer="bytes", workers=1, on_error="skip")
    assert stored_texts(tmp_path / "p_text_document") == ["a", "b"]

    write_jsonl(source, ["a", "!"])
    with pytest.raises(WorkerError, match="MemoryError"):
        indexed.preprocess(source, tmp_path / "q", tokenizer="bytes", on_error="skip")


def test_an_input_that_changes_during_the_run(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])

    def grow(progress):
        if progress.documents:
            write_jsonl(source, ["one", "two", "three"])

    with pytest.raises(InputError, match="changed while it was being read"):
        indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", progress=grow)
    assert not list(tmp_path.glob("o_*"))


def test_a_finished_job_is_not_repeated_and_other_output_is_kept(tmp_path):
    source, prefix = write_jsonl(tmp_path / "a.jsonl", ["one"]), tmp_path / "o_text_document"

    def build(**options):
        return indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", **options)

    assert not build().already_finished
    stamp, before = os.stat(f"{prefix}.bin").st_mtime_ns, pair_bytes(prefix)
    assert build(workers=1, engine="reference").already_finished
    with pytest.raises(OutputExistsError, match="append_eod was False and is now True"):
        build(append_eod=True)
    write_jsonl(source, ["other"])
    with pytest.raises(OutputExistsError, match=r"a\.jsonl has changed"):
        build()
    os.remove(f"{prefix}.manifest")
    with pytest.raises(OutputExistsError, match=r"no manifest.*`force=True`"):
        build()
    assert (os.stat(f"{prefix}.bin").st_mtime_ns, pair_bytes(prefix)) == (stamp, before)

    build(force=True)
    assert stored_texts(prefix) == ["other"]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".bin", ".idx", ".jsonl", ".manifest"]
