"""A dataset for each input file: shards, failures, and the folder as one dataset."""

import errno
import gzip
import json
import os
import pickle
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import indexed
from indexed.errors import IndexedWarning, MissingFileError, OptionError, OutputExistsError, TokenizerError
from indexed.executors.inline import InlineExecutor
from indexed.executors.local import LocalExecutor
from indexed.format.file_list import LIST_FOLDER
from indexed.pipeline.per_file import files_to_share
from indexed.samples.data import open_data
from indexed.storage import s3
from indexed.text.engines import EngineChoice, EngineMismatchError
from tests.commands import pair_bytes, write_jsonl
from tests.models import GPT2, folder
from tests.s3 import bucket, s3_server  # noqa: F401

# In the order of their paths. That is not the order of their outputs' prefixes.
NAMES = ["a.jsonl", "a/z.jsonl", "a0.jsonl", "b/c/d.jsonl", "b/e.jsonl", "f.jsonl"]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """Each file of `in` holds its own name. All work happens in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("indexed.executors.choice.LocalExecutor", lambda workers: InlineExecutor())
    for name in NAMES:
        add(name)


@pytest.fixture
def processes(monkeypatch):
    """Real workers, and as many as are asked for."""
    monkeypatch.setattr("indexed.executors.choice.LocalExecutor", LocalExecutor)
    monkeypatch.setattr("indexed.executors.cpus.usable_cpus", lambda: 8)


def add(name):
    write_jsonl(Path("in", name), [name])


def build(inputs="in", output="out", **options):
    return indexed.preprocess(inputs, output, per_file=True, **{"tokenizer": "bytes"} | options)


def failing(*arguments, **options):
    with pytest.raises(indexed.IndexedError, match="files failed") as raised:
        build(*arguments, **options)
    return pickle.loads(pickle.dumps(raised.value)).summary


def texts(name="out"):
    data = open_data(name)
    return [bytes(data.document(number).tolist()).decode() for number in range(data.document_count)]


def indexes():
    """Each output's inode, which changes when it is written again."""
    return {str(path): path.stat().st_ino for path in Path("out").rglob("*.idx")}


def watch_engine(monkeypatch, on_texts=lambda texts: None):
    """Log each start of an engine in the file `starts`, and show each batch to `on_texts` first."""

    class Watched(EngineChoice):
        def start(self, *, audits_at_once):
            with open("starts", "a") as log:
                print(os.getpid(), audits_at_once, file=log)
            encoder = super().start()
            plain = encoder.encode
            encoder.encode = lambda texts, *more: on_texts(texts) or plain(texts, *more)
            return encoder

    monkeypatch.setattr("indexed.pipeline.preprocess.choose_engine", lambda tokenizer, _: Watched(tokenizer))


def test_the_folder_is_the_dataset_of_one_job():
    Path("in/empty.jsonl").touch()
    seen = []
    summary = build(progress=seen.append)
    assert texts() == NAMES
    indexed.preprocess("in", "one", tokenizer="bytes")
    assert pair_bytes(indexed.merge("out", "merged")) == pair_bytes("one_text_document")
    assert (summary.inputs, summary.failed, summary.datasets[1].prefix) == (7, [], "out/a/z_text_document")
    assert seen[-1] == (summary.bytes_read, summary.bytes_read, 6, len("".join(NAMES)))
    before = indexes()
    assert build().already_finished
    assert indexes() == before


def test_named_files_keep_their_order_and_their_names():
    build([f"in/{name}" for name in reversed(NAMES)])
    before = indexes()
    build("in/b/e.jsonl", force=True)
    assert {path for path, inode in indexes().items() if inode != before.get(path)} == {
        "out/b/e_text_document.idx"
    }
    assert texts() == NAMES[::-1]


def test_parts_of_the_folder_read_in_the_same_way():
    os.truncate("in/f.jsonl", 5)
    failing()
    assert texts("out/b") == texts("out/b/**/*") == NAMES[3:5]
    assert texts("out/a*") == ["a.jsonl", "a0.jsonl"]
    for name in ("out/", "out/*", "out/**", "out/f_text_document"):
        with pytest.raises(MissingFileError, match=r"lacks 1 of .*in/f\.jsonl"):
            texts(name)


def test_a_folder_without_a_list_means_what_it_did_and_is_found_finished():
    build()
    shutil.rmtree(f"out/{LIST_FOLDER}")
    assert texts() == ["a0.jsonl", "a.jsonl", "f.jsonl"]
    assert build().already_finished
    assert texts() == NAMES


def test_the_list_is_no_input_and_no_stray_file():
    build(output="in")
    assert build(output="in").inputs == build("in/**/*.*", "in").inputs == len(NAMES)
    build()
    # Megatron's merge_datasets.py requires this of every file in a folder.
    files = [path for path in Path("out").iterdir() if path.is_file()]
    assert all(path.with_suffix(".idx").exists() for path in files)


@pytest.mark.parametrize("name", ["in", "in/*/*.jsonl", "each file"])
def test_shards_divide_the_files_and_a_new_file_moves_none(name):
    shutil.rmtree("in")
    for number in range(12):
        add(f"old/{number:02}.jsonl")

    def shares():
        inputs = sorted(Path("in").rglob("*.jsonl")) if name == "each file" else name
        return [{each.prefix for each in build(inputs, shard=f"{n}/3").datasets} for n in range(3)]

    first, before = shares(), indexes()
    assert all(first) and sum(map(len, first)) == len(before) == 12
    add("new/x.jsonl")  # The folder that holds all the files is now another.
    second = shares()
    assert all(old <= new for old, new in zip(first, second, strict=True))
    assert sum(map(len, second)) == len(indexes()) == 13 and before.items() <= indexes().items()
    assert texts() == ["new/x.jsonl", *(f"old/{number:02}.jsonl" for number in range(12))]


def test_a_files_shard_is_the_same_in_every_release():
    found = [each.prefix for each in build(shard="0/2").datasets]
    assert found == [f"out/{stem}_text_document" for stem in ["a0", "b/c/d", "b/e", "f"]]


def test_a_shard_may_have_no_file(cli):
    flags = ["--input", "in", "--per-file", "--output-prefix", "out", "--tokenizer", "bytes"]
    assert cli("preprocess", *flags, "--shard", "0/9999")[:2] == (0, "No file belongs to this shard.\n")
    status, _, errors = cli("verify", "out")
    assert status == 1 and "lacks 6 of its job's 6 files" in errors


def test_every_reader_names_the_missing_files(cli):
    build()
    os.remove("out/b/e_text_document.idx")
    os.remove("out/b/e_text_document.bin")
    lost = os.path.abspath("in/b/e.jsonl")
    plan = ["plan", "--seq-length", 4, "--global-batch-size", 1, "--split", "1", "--data-path"]
    for command in (["merge", "--output-prefix", "all", "--input"], plan, ["show"], ["info"], ["verify"]):
        status, *printed = cli(*command, "out")
        assert status == 1 and lost in "".join(printed), command
    for command in ("info", "verify"):
        found = json.loads(cli(command, "out", "--json")[1])
        assert (found["missing"], len(found["datasets"])) == ([lost], 5)
    build()
    assert cli("verify", "out")[0] == cli("verify", "out/**")[0] == cli(*plan, "out")[0] == 0


@pytest.mark.parametrize("name", ["cut.jsonl.gz", "cut.json.gz"])
def test_a_bad_file_fails_alone_and_is_done_once_mended(cli, small_units, name):
    whole = gzip.compress(write_jsonl(Path("plain"), [str(n) for n in range(400)]).read_bytes())
    Path("in", name).write_bytes(whole[:-20] if "jsonl" in name else whole[:15])
    Path("in/key.jsonl").write_text('{"body": "a"}')
    flags = ["--input", "in", "--per-file", "--output-prefix", "out", "--tokenizer", "bytes"]
    status, out, errors = cli("preprocess", *flags, "--json")
    found = json.loads(out)
    assert (status, len(found["datasets"])) == (1, 6) and "2 of 8 files failed" in errors
    assert [Path(each["input"]).name for each in found["failed"]] == [name, "key.jsonl"]
    assert "--json-keys" in found["failed"][1]["cause"]
    assert cli("preprocess", *flags)[1].count("Failed: ") == 2
    before = indexes()
    Path("in", name).write_bytes(whole)
    os.remove("in/key.jsonl")
    assert build().bytes_read == len(whole)
    assert before.items() < indexes().items()
    assert texts() == [*NAMES[:5], *map(str, range(400)), NAMES[5]]


def test_a_file_that_kills_its_worker_fails_alone(processes, monkeypatch):
    watch_engine(monkeypatch, lambda texts: "poison" in texts and os.kill(os.getpid(), signal.SIGKILL))
    # Its first units are in the journal when the worker dies.
    write_jsonl(Path("in/x.jsonl"), ["a" * 1000] * 600 + ["poison"])
    summary = failing(workers=3)
    assert [(Path(name).name, "was killed" in cause) for name, cause in summary.failed] == [("x.jsonl", True)]
    assert len(summary.datasets) == len(NAMES) and Path("out/x.partial").exists()
    add("x.jsonl")
    build(workers=3)
    assert texts() == [*NAMES, "x.jsonl"]


def test_each_worker_starts_one_engine_and_only_one_audits_at_once(processes, monkeypatch):
    watch_engine(monkeypatch)
    build(workers=3)
    workers, audits = zip(*map(str.split, Path("starts").read_text().splitlines()), strict=True)
    assert len(set(workers)) == 3 and sorted(audits) == ["False", "False", "True"]
    assert texts() == NAMES


def test_a_huge_file_feeds_all_workers(processes, monkeypatch, small_units):
    def log_worker(texts):
        if texts[0] == "huge":
            Path(f"worker-{os.getpid()}").touch()

    watch_engine(monkeypatch, log_worker)
    write_jsonl(Path("in/x.jsonl"), ["huge"] * 1000)
    seen = []
    build(workers=2, progress=seen.append)
    assert len(list(Path().glob("worker-*"))) == 2
    assert texts() == [*NAMES, *["huge"] * 1000]
    assert seen == sorted(seen) and len(seen) > 20 and seen[-1].bytes_done == seen[-1].bytes_total


@pytest.mark.parametrize(
    ("sizes", "fed", "shared"),
    [
        ([100] * 16, 16, 0),
        ([100] * 1000, 16, 0),
        ([100] * 17, 16, 1),
        ([100] * 3, 16, 3),
        ([100] * 10, 7, 0),  # Ten streams at once beat one that feeds seven workers.
        ([5000, *[100] * 32], 7, 1),
        ([1] * 3, 16, 0),
    ],
)
def test_which_files_are_shared(sizes, fed, shared):
    assert files_to_share(sizes, 16, fed=fed, cost=1) == shared


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (EngineMismatchError("other ids"), TokenizerError, "add `force=True`"),
        (OSError(errno.ENOSPC, "full"), OSError, "full"),
    ],
)
def test_what_concerns_every_file_stops_the_run(monkeypatch, error, raised, message):
    def fail(texts):
        if NAMES[3] in texts:  # The largest file, which is done first.
            raise error

    watch_engine(monkeypatch, fail)
    with pytest.raises(raised, match=message):
        build()
    assert not indexes()


def test_other_options_are_refused_before_they_mix_in():
    build(shard="0/2")
    before = indexes()
    with pytest.raises(OutputExistsError, match="append_eod was False"):
        build(shard="1/2", append_eod=True)
    assert indexes() == before


def test_a_finished_file_that_has_changed_is_kept_and_reported():
    build()
    write_jsonl(Path("in/f.jsonl"), ["another"])
    ((_, cause),) = failing().failed
    assert "has changed" in cause and texts() == NAMES


def test_commands_add_up_and_finished_files_outlive_their_inputs():
    for name in ("f.jsonl", "a.jsonl"):
        build(f"in/{name}")
        os.remove(f"in/{name}")
    Path("in/bad.jsonl").write_text("{")
    failing("in/bad.jsonl")
    build("in/a0.jsonl")
    with pytest.raises(MissingFileError, match=r"bad\.jsonl"):
        texts()
    os.remove("in/bad.jsonl")
    build("in/a0.jsonl")
    assert texts() == ["a.jsonl", "a0.jsonl", "f.jsonl"]


@pytest.mark.parametrize("first", ['{"text": "first"}', "{"])
def test_another_commands_file_keeps_its_name(first):
    Path("in/a/e.jsonl").write_text(first)
    with suppress(indexed.IndexedError):
        build("in/a")
    with pytest.raises(OutputExistsError, match=r"is for .*in/a/e\.jsonl, and .*in/b/e\.jsonl would take"):
        build("in/b")
    if first == "{":
        add("a/e.jsonl")
    build(["in/a", "in/b"])
    assert texts() == ["a/e.jsonl" if first == "{" else "first", "a/z.jsonl", *NAMES[3:5]]


def test_a_file_may_be_mended_under_another_ending(small_units):
    lines = write_jsonl(Path("in/x.jsonl"), [str(n) for n in range(400)]).read_bytes()
    Path("in/x.jsonl").write_bytes(lines + b"{")
    failing()
    assert Path("out/x.partial").exists()
    os.remove("in/x.jsonl")
    Path("in/x.jsonl.gz").write_bytes(gzip.compress(lines))
    build()
    assert texts() == [*NAMES, *map(str, range(400))]


def test_a_glob_over_several_jobs_names_the_missing_files(cli):
    build("in/a", "out/one")
    os.truncate("in/b/e.jsonl", 5)
    failing("in/b", "out/two")
    assert texts("out/*/z*") == ["a/z.jsonl"]
    for name in ("out/*/*_text_document", "out/**", "out/**/*.idx"):
        with pytest.raises(MissingFileError, match=r"lacks 1 of .*in/b/e\.jsonl"):
            texts(name)
        assert json.loads(cli("verify", name, "--json")[1])["missing"] == [os.path.abspath("in/b/e.jsonl")]


@pytest.mark.parametrize("command", ["info", "verify"])
def test_a_shells_glob_may_name_the_list(cli, command):
    def checked():
        status, out, _ = cli(command, *Path("out").iterdir(), "--json")
        return status, len(json.loads(out)["datasets"]), json.loads(out)["missing"]

    build()
    assert checked() == (0, 6, [])
    os.remove("out/b/e_text_document.idx")
    os.remove("out/b/e_text_document.bin")
    os.remove("out/b/e_text_document.manifest")
    assert checked() == (1, 5, [os.path.abspath("in/b/e.jsonl")])


def test_a_wrong_key_leaves_nothing_missing():
    assert len(failing(json_keys="txt").failed) == len(NAMES)
    build()
    assert texts() == NAMES


def test_several_keys_and_other_datasets_are_pointed_out():
    for name in NAMES:
        Path("in", name).write_text(json.dumps({"text": name, "title": name.upper()}))
    build(json_keys=["text", "title"])
    with pytest.warns(IndexedWarning, match=r"give 'out/\*\*/\*_text_document'"):
        assert texts() == [text for name in NAMES for text in (name, name.upper())]
    assert texts("out/**/*_text_document") == NAMES
    indexed.merge("out/f_text_document", "out/0_text_document")
    with pytest.warns(IndexedWarning, match="0_text_document is not of the job"):
        assert texts("out/**/*_text_document") == [*NAMES, "f.jsonl"]


def test_notes_add_up_over_files():
    for number in range(25):
        Path(f"in/{number}.jsonl").write_text('{"text": "a"}\n{cut\n')
    summary = build(on_error="skip")
    assert summary.skipped == 25 and len(summary.notes) < 12
    assert "Records were skipped in 25 files in all. Their manifests list them." in summary.notes


def test_conversations_keep_their_masks():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for name in NAMES:
        write_jsonl(Path("in", name), [turns], key="messages")
    template = "{% for m in messages %}:{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    options = {"tokenizer": folder(GPT2), "chat_key": "messages", "chat_template": template}
    build(engine="reference", **options)
    indexed.preprocess("in", "one", engine="reference", **options)
    indexed.merge("out", "merged")
    for suffix in ("", "_loss_mask"):
        assert pair_bytes(f"merged{suffix}") == pair_bytes(f"one_messages_document{suffix}")


def test_from_s3_to_s3(bucket):  # noqa: F811
    for name in [*NAMES[1:4], "bad.jsonl"]:
        body = b"{" if name == "bad.jsonl" else Path("in", name).read_bytes()
        s3.request("put_object", f"{bucket}/in/{name}", Body=body)
    failing(f"{bucket}/in", f"{bucket}/out")
    with pytest.raises(MissingFileError, match=f"{bucket}/in/bad.jsonl"):
        texts(f"{bucket}/out")
    s3.request("delete_object", f"{bucket}/in/bad.jsonl")
    assert build(f"{bucket}/in/", f"{bucket}/out/").already_finished
    assert texts(f"{bucket}/out") == NAMES[1:4]
    assert texts(f"{bucket}/out/b") == texts(f"{bucket}/out/b/*/d*") == [NAMES[3]]
    assert build(f"{bucket}/in/b/**", "local").datasets[0].prefix == "local/c/d_text_document"
    with pytest.raises(OptionError, match="needs a folder"):
        build(f"{bucket}/in", None)


def test_what_cannot_work_is_refused():
    with pytest.raises(OptionError, match="needs a folder"):
        build(output=None, shard="0/2")
    with pytest.raises(OptionError, match="needs the size"):
        build("/dev/null")


def test_a_broken_link_fails_alone_until_it_leads_somewhere():
    os.symlink(os.path.abspath("later.jsonl"), "in/link.jsonl")
    summary = failing()
    assert len(summary.datasets) == len(NAMES)
    assert [os.path.basename(path) for path, _ in summary.failed] == ["link.jsonl"]
    with pytest.raises(MissingFileError, match=r"link\.jsonl"):
        open_data("out")
    write_jsonl(Path("later.jsonl"), ["here"])
    build()
    assert len(open_data("out")) == len(NAMES) + 1
