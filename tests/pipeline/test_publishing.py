"""What a job may replace, and what the next run makes of a job that was stopped while it published."""

import errno
import json
import os
import resource
import shutil
import signal
import tracemalloc
from itertools import product
from pathlib import Path

import pytest

import indexed
from indexed.errors import OptionError, OutputExistsError, TokenizerError
from indexed.pipeline.workspace import Workspace, local_root
from indexed.text.engines import EngineChoice
from tests import models
from tests.commands import PREPROCESS, run, stored_texts, wait_until, write_jsonl
from tests.s3 import bucket, read_bytes, s3_server  # noqa: F401

TEXTS = [f"text {number}" for number in range(60)]
KINDS = {
    "keys": {"json_keys": ["text", "title"]},
    "flat": {"output_format": "flat"},
    "npy": {"output_format": "npy", "seq_length": 4},
}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch, small_units):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text("".join(json.dumps({"text": text, "title": "t"}) + "\n" for text in TEXTS))
    Path("old.jsonl").write_text(json.dumps({"text": "the old text", "title": "old"}))


def build(source="in.jsonl", prefix="out/o", **options):
    return indexed.preprocess(source, prefix, **{"tokenizer": "bytes", "workers": 1, **options})


def contents(folder):
    """Every file's bytes and every folder's name, hidden or not."""
    paths = Path(folder).rglob("*")
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def never(_):
    raise AssertionError("the job began to work")


def killed_at_rename(number, **options):
    """Kill a forced run after that many renames into or out of its final names. False if it has fewer."""
    if (child := os.fork()) == 0:
        replace, done = os.replace, []

        def deadly(old, new):
            replace(old, new)
            if any(".partial" not in str(path) and ".writing" not in str(path) for path in (old, new)):
                done.append(new)
                if len(done) == number:
                    os.kill(os.getpid(), signal.SIGKILL)

        try:
            os.replace = deadly
            build(force=True, **options)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize(("kind", "renames"), [("keys", 12), ("flat", 4), ("npy", 6)])
def test_no_encoding_is_repeated_after_a_kill_while_publishing(kind, renames):
    options = KINDS[kind]
    build(prefix="whole/o", **options)
    build("old.jsonl", "before/o", **options)
    for number, force in product((renames - 1, renames), (False, True)):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("before", "out")
        assert killed_at_rename(number, **options)
        assert build(force=force, **options).bytes_read == 0
        assert contents("out") == contents("whole")
    assert not killed_at_rename(renames + 1, **options)


def test_a_stopped_job_does_not_replace_what_was_written_since():
    build("old.jsonl")
    assert killed_at_rename(2)
    with indexed.MMapIndexedDatasetBuilder("out/o_text_document.bin") as builder:
        builder.add_document([104, 105], [2])
    with pytest.raises(OutputExistsError, match="not this job's"):
        build()
    assert stored_texts("out/o_text_document") == ["hi"]
    assert build(force=True).bytes_read == 0


def test_a_refused_job_leaves_a_killed_commit_to_its_owner():
    assert killed_at_rename(1)
    with pytest.raises(OutputExistsError, match="another job"):
        build(json_keys="title")
    assert build().bytes_read == 0


@pytest.mark.parametrize("gone", [[], ["journal"], ["journal", "scratch", "replacing"]])
def test_a_run_that_was_stopped_while_tidying_up(monkeypatch, gone):
    def stop_after_publishing(workspace):
        if os.path.exists("out/o_text_document.idx"):
            for name in gone:
                os.rename(workspace.folder / name, name)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, "clear", stop_after_publishing)
        build()
    assert build().bytes_read == 0
    assert sorted(os.listdir("out")) == [f"o_text_document.{end}" for end in ("bin", "idx", "manifest")]


def leave_old_plan(moved):
    """The folder as release 0.1.0 left it, when it was killed after moving that many files."""

    def stop(progress):
        if progress.documents == len(TEXTS):
            raise KeyboardInterrupt

    build(prefix="whole/o")
    with pytest.raises(KeyboardInterrupt):
        build(progress=stop)
    (folder,) = Path("out/o.partial").glob("run-*")
    moves = []
    for staged, ending in (("0.tokens", "bin"), ("0.json", "manifest"), ("0.index", "idx")):
        status = os.stat(shutil.copy(f"whole/o_text_document.{ending}", folder / staged))
        final, stamp = os.path.abspath(f"out/o_text_document.{ending}"), [status.st_size, status.st_mtime_ns]
        moves.append({"staged": staged, "final": final, "commits": ending == "idx", "stamp": stamp})
        Path(final).write_text("of the dataset before")
    (folder / "publishing").write_text(json.dumps([m | {"mark": None, "replaces": None} for m in moves]))
    if moved:
        os.remove("out/o_text_document.idx")
    for move in moves[:moved]:
        os.replace(folder / move["staged"], move["final"])


@pytest.mark.parametrize("moved", range(4))
def test_a_plan_of_release_0_1_0_is_finished(moved):
    leave_old_plan(moved)
    if moved == 1:
        assert killed_at_rename(2)  # Finishing it can be killed too.
    assert build(progress=never).bytes_read == 0
    assert contents("out") == contents("whole")


def test_an_old_plan_to_upload_is_finished(bucket):  # noqa: F811
    leave_old_plan(0)
    (plan,) = Path("out/o.partial").glob("*/publishing")
    moves = json.loads(plan.read_text())
    for move in moves:
        move.update(final=f"{bucket}/{os.path.basename(move['final'])}", mark="0" * 32)
    plan.write_text(json.dumps(moves))
    shutil.copytree("out/o.partial", local_root(f"{bucket}/o.partial"))
    assert build(prefix=f"{bucket}/o", progress=never).bytes_read == 0
    assert {name: read_bytes(f"{bucket}/{name}") for name in os.listdir("whole")} == contents("whole")


def test_an_old_plan_does_not_join_other_tokens():
    leave_old_plan(1)
    Path("out/o_text_document.bin").write_text("another tool's")
    with pytest.raises(OutputExistsError):
        build()
    assert not os.path.exists("out/o_text_document.idx")


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("o.manifest", {"source": "o.manifest", **KINDS["flat"]}),
        ("o.bin", {"source": "o.bin", **KINDS["flat"]}),
        ("o_text_document.manifest", {"source": "o_text_document.manifest"}),
        ("o/meta.json", {"source": "o/meta.json", **KINDS["npy"]}),
        ("o/val.npy", {"val_input": "o/val.npy", **KINDS["npy"]}),
        (
            "o.manifest",
            {"source": ["in.jsonl", "o.manifest"], "prefix": None, "per_file": True, **KINDS["flat"]},
        ),
    ],
)
def test_an_input_is_never_replaced(name, options, force):
    write_jsonl(Path(name), TEXTS)
    before = contents(".")
    with pytest.raises(OptionError, match="both an input and an output"):
        build(**{"prefix": "o", **options}, force=force, progress=never)
    assert contents(".") == before


def test_a_tokenizers_file_and_a_chat_template_are_inputs_too(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    model = models.folder(models.SMOL) / "tokenizer.json"
    os.mkdir("o")
    shutil.copy(model, "o/meta.json")
    with pytest.raises(OptionError, match=r"meta\.json is both an input"):
        build(prefix="o", tokenizer="~/o/meta.json", engine="reference", force=True, **KINDS["npy"])
    template = "o_text_document_loss_mask.manifest"
    Path(template).write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    chat = {"chat_key": "text", "chat_template": f"~/{template}"}
    with pytest.raises(OptionError, match=r"mask\.manifest is both an input"):
        build(prefix="o", tokenizer=model, engine="reference", force=True, **chat)


@pytest.mark.parametrize(("kind", "name"), [("flat", "o.manifest"), ("keys", "o_title_document.manifest")])
def test_another_tools_file_needs_force(kind, name):
    write_jsonl(Path(name), ["not ours"])
    with pytest.raises(OutputExistsError, match=rf"{name} exists.*`force=True`"):
        build(prefix="o", progress=never, **KINDS[kind])
    assert name in build(prefix="o", force=True, **KINDS[kind]).files


def test_a_tokenizer_that_is_briefly_missing_costs_no_work():
    def stop(progress):
        if progress.documents >= 20:
            raise KeyboardInterrupt

    class Missing(EngineChoice):
        def start(self, **options):
            raise TokenizerError("its folder is missing")

    with pytest.raises(KeyboardInterrupt):
        build(progress=stop)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TokenizerError, match="missing"):
        patch.setattr("indexed.pipeline.preprocess.choose_engine", lambda tokenizer, _: Missing(tokenizer))
        build()
    seen = []
    build(progress=seen.append)
    assert seen[0].documents >= 20
    assert stored_texts("out/o_text_document") == TEXTS


def test_skipped_records_take_no_memory_in_the_parent(monkeypatch):
    monkeypatch.setattr("indexed.pipeline.recipes.base.SLOW_UNIT_BYTES", 3000)

    def peak(records):
        Path("bad.jsonl").write_text('{"text": "a"}\n' + '{"id": 1}\n' * records)
        tracemalloc.start()
        try:
            summary = build("bad.jsonl", on_error="skip", force=True)
            assert summary.skipped == records
            assert "Skipped" in summary.notes[-2] and summary.notes[-2].endswith("choose with `json_keys`")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40_000) < peak(20_000) + 1_000_000
    assert b"choose with --json-keys" in Path("out/o_text_document.manifest").read_bytes()


def test_too_many_keys_for_the_limit_on_open_files():
    keys = [f"k{number}" for number in range(300)]
    Path("wide.jsonl").write_text(json.dumps(dict.fromkeys(keys, "a")))
    command = [*PREPROCESS, "--input", "wide.jsonl", "--tokenizer", "bytes", "--output-prefix", "out/o"]

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    result = run(*command, "--json-keys", *keys, preexec_fn=limit)
    assert result.returncode == 1
    assert "1024 files open (ulimit -n), and the job needs 1200" in result.stderr
    assert not os.listdir("out")


def test_a_file_system_that_cannot_sync(monkeypatch):
    refused = []

    def refuse(_):
        refused.append(True)
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse)
    monkeypatch.setattr("indexed.pipeline.workspace._SYNC_SECONDS", 0.001)
    build(progress=lambda _: wait_until(lambda: refused))
    assert stored_texts("out/o_text_document") == TEXTS


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    build("~/in.jsonl", "~/out/a")
    build("~/in.jsonl", "~/out/b", val_input="~/old.jsonl", **KINDS["npy"])
    build("~/in.jsonl", "~/out", per_file=True, **KINDS["flat"])
    assert {"a_text_document.idx", "b/val.npy", "in.bin"} < contents("out").keys()
    assert not os.path.exists("~")
