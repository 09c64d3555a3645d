"""Workers that own files give what one worker gives unit by unit, in whatever order they finish."""

import gzip
import json
import os
import random
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

import indexed
from indexed.errors import InputError, OutputExistsError, WorkerError
from indexed.executors.base import Outcome, Pool
from indexed.executors.inline import InlineExecutor
from indexed.format.manifest import Block, read_manifest, read_tables
from indexed.pipeline import part_schedule, part_worker
from indexed.pipeline.part_worker import Encode, Join
from indexed.pipeline.parts import Lump, sources_to_deal
from indexed.pipeline.worker import UnitEncoder
from indexed.text.engines import EngineChoice, EngineMismatchError
from indexed.text.inputs.compression import zstd
from indexed.text.inputs.reader import UnitReader
from tests import models
from tests.commands import pair_bytes, stored_texts

KEYS = ["text", "title"]


class Shuffling(InlineExecutor, Pool):
    """Runs each unit in this process when it is its turn to end, and draws those turns at random."""

    def __init__(self, seed=0, *, workers=4, is_local=True):
        self.workers, self.is_local = workers, is_local
        self.rng, self.running, self.submitted, self.dealt = random.Random(seed), {}, [], set()

    def map(self, task, units, *, answer=None):
        noted = (self.dealt.add(Path(each.unit.source.path).name) or each for each in units)
        return super().map(task, noted, answer=answer)

    @contextmanager
    def pool(self, task):
        self.run, self.running = task.start(), {}
        yield self

    def has_room(self):
        return len(self.running) < self.workers

    def submit(self, number, unit):
        assert self.has_room() and number not in self.running
        self.running[number] = unit
        self.submitted.append(unit.work)

    def choose(self):
        return self.rng.choice(sorted(self.running))

    def wait(self, seconds):
        number = self.choose()
        return Outcome(number, self.run(self.running.pop(number)))


class LastFirst(Shuffling):
    """The first part is as slow as can be."""

    def choose(self):
        return max(self.running)


def rows(name, count):
    return [{"text": f"{name} é{n} " * (n % 7), "title": f"{name}{n}"} for n in range(count)]


def lines(name, count):
    return "".join(json.dumps(row) + "\n" for row in rows(name, count)).encode()


@pytest.fixture(autouse=True)
def build(tmp_path, monkeypatch, small_units):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")

    def call(executor, prefix="out/o", **options):
        monkeypatch.setattr("indexed.executors.choice.LocalExecutor", lambda workers: executor)
        return indexed.preprocess("in", prefix, **{"tokenizer": "bytes", "json_keys": KEYS, **options})

    return call


@pytest.fixture
def encoded(monkeypatch):
    """The file and the start of each unit that is encoded."""
    seen, read = [], UnitReader.__call__

    def noting(reader, unit):
        seen.append((Path(unit.source.path).name, unit.start))
        return read(reader, unit)

    monkeypatch.setattr(UnitReader, "__call__", noting)
    return seen


def write_compressed(files=8, count=40):
    for number in range(files):
        Path(f"in/{number:02}.jsonl.gz").write_bytes(gzip.compress(lines(f"f{number}", count)))


def write_mixed():
    Path("in/a.jsonl").write_bytes(lines("a", 150).replace(b"\n", b"\n\n", 40))
    Path("in/b.jsonl.gz").write_bytes(gzip.compress(lines("b", 60)))
    Path("in/c.jsonl").touch()
    for number in range(9):
        Path(f"in/d{number}.jsonl").write_bytes(lines(f"d{number}", number % 3))
    parquet.write_table(pyarrow.Table.from_pylist(rows("e", 60)), "in/e.parquet", row_group_size=9)
    Path("in/f.jsonl.zst").write_bytes(zstd.compress(lines("f", 50) + b"{\n" + lines("g", 20)))
    Path("in/g.json").write_text(json.dumps(rows("h", 12), indent=1))


def result(folder):
    """All but the blocks, which follow the units. Those are checked against the tokens."""
    found = []
    for prefix in (f"{folder}/o_{key}_document" for key in KEYS):
        tables, manifest = read_tables(prefix), read_manifest(prefix)
        with open(f"{prefix}.bin", "rb") as file:
            assert all(Block.of(file.read(block.size)) == block for block in tables.bin_blocks)
            assert not file.read()
        found.append((pair_bytes(prefix), manifest, list(tables.skipped), list(tables.line_marks)))
    assert not Path(folder, "o.partial").exists()
    return found


def unit_by_unit(build, **options):
    build(executor := Shuffling(workers=1), "whole/o", force=True, **options)
    assert not executor.submitted
    return result("whole")


def before_encoding(patch, hook):
    """Have the workers call `hook` with each batch of texts."""

    class Hooked(EngineChoice):
        def start(self, **options):
            encoder = super().start(**options)
            honest = encoder.encode
            encoder.encode = lambda texts, *dtype: hook(texts) or honest(texts, *dtype)
            return encoder

    patch.setattr("indexed.pipeline.preprocess.choose_engine", lambda tokenizer, _: Hooked(tokenizer))


def stop_at(documents):
    def stop(progress):
        if progress.documents >= documents:
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize("is_local", [True, False])
def test_any_order_gives_the_same_files(build, is_local, monkeypatch):
    monkeypatch.setattr(part_worker, "PAGE_BYTES", 64)
    write_mixed()
    expected = unit_by_unit(build, on_error="skip")
    assert stored_texts("whole/o_title_document")[148:152] == ["a148", "a149", "b0", "b1"]
    for seed, workers in enumerate([2, 3, 9]):
        executor, seen = Shuffling(seed, workers=workers, is_local=is_local), []
        summary = build(executor, on_error="skip", force=True, progress=seen.append)
        assert result("out") == expected
        assert all(list(column) == sorted(column) for column in zip(*seen, strict=True))
        assert seen[-1].bytes_done == seen[-1].bytes_total == summary.bytes_read
        parts = [work.slices for work in executor.submitted if isinstance(work, Encode)]
        names = [[Path(each.source.path).name for each in part] for part in parts]
        assert names.count(["a.jsonl"]) > 1 and names.count(["e.parquet"]) > 1
        assert max(map(len, names)) > 1


@pytest.mark.parametrize(("held_bytes", "joins"), [(10**6, 0), (2000, 8)])
def test_small_parts_that_end_in_order_need_no_copy(build, monkeypatch, held_bytes, joins):
    class InOrder(Shuffling):
        def choose(self):
            return min(self.running)

    monkeypatch.setattr(part_worker, "_HELD_BYTES", held_bytes)
    monkeypatch.setattr(part_worker, "HELD_SECONDS", 1000)
    write_compressed()
    build(executor := InOrder())
    assert sum(isinstance(work, Join) for work in executor.submitted) == joins
    assert result("out") == unit_by_unit(build)


def test_offsets_that_a_mended_file_has_moved_are_not_used(build):
    class Stopped(Shuffling):
        def choose(self):
            if 0 not in self.running:
                raise KeyboardInterrupt
            return 0

    write_compressed()
    with pytest.raises(KeyboardInterrupt):
        build(Stopped())
    # As if the run had ended on bad input.
    (next(Path("out").glob("*/run-*")) / "stopped").touch()
    assert list(Path("out").glob("*/*/parts/*/*.offsets"))
    Path("in/00.jsonl.gz").write_bytes(gzip.compress(lines("f0", 41)))
    build(LastFirst())
    assert result("out") == unit_by_unit(build)


def test_shards_in_parts_make_up_the_whole(build):
    write_mixed()
    build(Shuffling(workers=1), "whole/o", on_error="skip")
    titles = []
    for number in range(3):
        build(Shuffling(is_local=False), on_error="skip", shard=f"{number}/3")
        titles += stored_texts(f"out/o_title_document_shard-0000{number}-of-00003")
    assert titles == stored_texts("whole/o_title_document")


def test_a_huge_compressed_file_feeds_all_workers(build):
    write_compressed(count=5)
    Path("in/04.jsonl.gz").write_bytes(gzip.compress(lines("huge", 500)))
    build(executor := Shuffling())
    assert executor.dealt == {"04.jsonl.gz"} and executor.submitted
    assert result("out") == unit_by_unit(build)


@pytest.mark.parametrize(
    ("weights", "workers", "fed", "dealt"),
    [
        ([10] * 60, 36, 8, 0),
        ([10] * 20, 36, 8, 0),  # Twenty busy workers beat the eight that the parent can feed,
        ([10] * 20, 36, 36, 20),  # unless they are slow enough for it to feed all.
        ([10] * 4, 36, 8, 4),
        ([200] + [1] * 800, 36, 8, 1),
        ([11, 10], 2, 2, 0),
        ([30, 10], 2, 2, 1),
    ],
)
def test_files_are_dealt_out_where_that_is_quicker(weights, workers, fed, dealt):
    lumps = [Lump(weight, weight, number) for number, weight in enumerate(weights)]
    assert sources_to_deal(lumps, sum(weights), workers=workers, fed=fed) == set(range(dealt))


@pytest.mark.parametrize(
    "caps", [{"max_documents": 1}, {"max_documents": 80}, {"max_documents": 131}, {"max_tokens": 2500}]
)
def test_a_cap_hides_what_lies_beyond_it(build, caps):
    write_compressed()
    # The first fault lies in the part in which two of the caps are reached.
    Path("in/03.jsonl.gz").write_bytes(gzip.compress(lines("f3", 40) + b"{\n"))
    Path("in/04.jsonl.gz").write_bytes(gzip.compress(lines("f4", 40))[:-30])
    expected = unit_by_unit(build, **caps)
    for executor in (Shuffling(), LastFirst()):
        build(executor, force=True, **caps)
        assert result("out") == expected


def test_a_small_cap_stops_each_worker_early(build, encoded):
    write_compressed(count=200)
    build(LastFirst(), max_documents=2)
    assert len(encoded) <= 4


def test_the_first_error_in_the_input_is_the_one_raised(build):
    write_compressed()
    Path("in/01.jsonl.gz").write_bytes(gzip.compress(lines("a", 33) + b"[\n" + lines("b", 5)))
    Path("in/02.jsonl.gz").write_bytes(gzip.compress(lines("c", 40))[:-30])
    with pytest.raises(InputError, match=r"01\.jsonl\.gz:34: "):
        build(LastFirst())
    with pytest.raises(InputError, match=r"02\.jsonl\.gz is cut short"):
        build(LastFirst(), on_error="skip")


def test_tiny_files_that_are_encoded_together_keep_their_own_reports(build, monkeypatch):
    monkeypatch.setattr("indexed.pipeline.recipes.base.SLOW_UNIT_BYTES", 1 << 18)
    for number in range(150):
        Path(f"in/{number:03}.jsonl").write_bytes(b"\n" * (number % 2) + lines(f"f{number}", number % 4))
    Path("in/007.jsonl").write_text('{"text": ["two", "", "texts"], "title": ""}\n{\n')
    # Only the recipe finds this record bad: half a surrogate pair has no UTF-8.
    Path("in/090.jsonl").write_bytes(lines("a", 2) + b'{"text": "\\ud800", "title": "t"}\n')
    build(executor := Shuffling(workers=1), on_error="skip")
    monkeypatch.setattr("indexed.pipeline.parts._MANY_FILES", 1000)
    assert executor.submitted and result("out") == unit_by_unit(build, on_error="skip")

    Path("in/009.jsonl.gz").write_bytes(b"no archive")
    with pytest.raises(InputError, match=r"007\.jsonl:2: "):
        build(Shuffling(), "other/o")


def test_tiny_files_of_conversations_keep_their_masks(build, monkeypatch):
    monkeypatch.setattr("indexed.pipeline.recipes.base.SLOW_UNIT_BYTES", 1 << 18)
    monkeypatch.setattr("indexed.pipeline.recipes.base.FAST_UNIT_BYTES", 1 << 18)
    for number in range(70):
        record = {"q": "Why? " * number, "a": "<|im_end|>" if number == 50 else f"Because {number}."}
        Path(f"in/{number:02}.jsonl").write_text(f"{json.dumps(record)}\n" * (number % 3))
    options = {"tokenizer": models.folder(models.SMOL), "prompt_key": "q", "completion_key": "a"}
    found = []
    for many_files in (32, 1000):
        monkeypatch.setattr("indexed.pipeline.parts._MANY_FILES", many_files)
        executor = Shuffling(workers=1)
        summary = build(executor, f"{many_files}/o", json_keys="text", engine="reference", **options)
        assert bool(executor.submitted) == (many_files == 32)
        found.append([(pair_bytes(each.prefix), read_manifest(each.prefix)) for each in summary.datasets])
    assert found[0] == found[1] and found[0][0][1].totals.texts_with_special_tokens == 2


@pytest.mark.parametrize("unit_bytes", [500, 1 << 18])
def test_a_mismatch_of_engines_discards_every_part(build, monkeypatch, unit_bytes):
    monkeypatch.setattr("indexed.pipeline.recipes.base.SLOW_UNIT_BYTES", unit_bytes)

    def suspect(texts):
        if "f230" in texts:
            raise EngineMismatchError("use the reference", texts.index("f230"))

    before_encoding(monkeypatch, suspect)
    write_compressed()
    with pytest.raises(indexed.errors.TokenizerError, match=r"02\.jsonl\.gz:31: use the reference"):
        build(LastFirst(), on_error="skip")
    assert not Path("out/o.partial").exists()


@pytest.mark.parametrize("broken", ["00.jsonl.gz", "02.jsonl.gz"])
def test_after_a_file_is_mended_finished_parts_of_later_ones_are_kept(build, encoded, broken):
    write_compressed()
    good = Path("in", broken).read_bytes()
    Path("in", broken).write_bytes(good[:-100])
    with pytest.raises(InputError, match="cut short"):
        build(LastFirst())
    assert "07.jsonl.gz" in dict(encoded)
    Path("in", broken).write_bytes(good)
    encoded.clear()
    build(Shuffling())
    assert set(dict(encoded)) == {broken}
    assert result("out") == unit_by_unit(build)


def test_a_job_that_failed_at_its_first_record_needs_no_force(build):
    write_compressed()
    Path("in/00.jsonl.gz").write_bytes(gzip.compress(b'{"title": "t"}\n'))
    with pytest.raises(InputError):
        build(LastFirst())
    build(Shuffling(), json_keys="title")
    assert len(stored_texts("out/o_title_document")) == 1 + 7 * 40


@pytest.mark.parametrize("damaged", [None, "tokens", "journal"])
def test_a_part_resumes_inside_its_file(build, encoded, monkeypatch, damaged):
    write_compressed(files=4, count=100)
    monkeypatch.setattr(part_worker, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(part_worker, "HELD_SECONDS", 0)
    encode = UnitEncoder.__call__

    def interrupted(encoder, numbered):
        if numbered.unit.start > 4000:
            raise KeyboardInterrupt
        return encode(encoder, numbered)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(UnitEncoder, "__call__", interrupted)
        build(LastFirst())
    with pytest.raises(OutputExistsError, match="append_eod was False"):
        build(Shuffling(), append_eod=True)
    if damaged:
        (path,) = Path("out").glob(f"*/*/parts/*/*.{damaged}")
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    encoded.clear()
    seen = []
    summary = build(Shuffling(workers=3), progress=seen.append)
    resumed_at = min(start for name, start in encoded if name == "03.jsonl.gz")
    assert 0 < resumed_at < 3000 if damaged else resumed_at > 4000
    assert seen[0].documents > 0 and summary.bytes_read < seen[0].bytes_total
    assert result("out") == unit_by_unit(build)


def test_units_and_parts_resume_each_other(build):
    """Units are also how release 0.1.0 filled its journal."""
    write_mixed()
    for documents, workers in [(30, 1), (100, 4), (170, 1), (250, 2), (300, 1)]:
        with pytest.raises(KeyboardInterrupt):
            build(Shuffling(workers=workers), on_error="skip", progress=stop_at(documents))
    build(Shuffling(), on_error="skip")
    assert result("out") == unit_by_unit(build, on_error="skip")


def test_a_slow_part_holds_up_the_others_only_when_the_disk_is_spent(build):
    class Watching(LastFirst):
        def choose(self):
            on_disk.append(len(list(Path("out").glob("*/*/parts/*"))))
            return super().choose()

    on_disk = []
    write_compressed(files=30, count=200)
    build(Watching(workers=2), max_documents=5000, json_keys="title")
    # The limit is on weight, and these parts differ a little.
    assert (
        2 * part_schedule.WAITING_PER_WORKER - 1 <= max(on_disk) <= 2 * part_schedule.WAITING_PER_WORKER + 2
    )


def test_nodes_never_write_to_one_page(build, monkeypatch):
    writers = {}

    def noting(module):
        write_at = module.write_at

        def write(path, data, offset):
            if Path(path).name in ("0.tokens", "1.tokens") and len(data):
                writer = "parent" if module is part_schedule else executor.current
                for page in range(offset // 64, (offset + len(data) - 1) // 64 + 1):
                    assert writers.setdefault((path, page), writer) == writer
            write_at(path, data, offset)

        monkeypatch.setattr(module, "write_at", write)

    class Noting(Shuffling):
        def choose(self):
            self.current = super().choose()
            return self.current

    monkeypatch.setattr(part_worker, "PAGE_BYTES", 64)
    noting(part_worker)
    noting(part_schedule)
    write_compressed()
    build(executor := Noting(is_local=False))
    assert set(writers.values()) == {"parent", *range(8)}
    assert result("out") == unit_by_unit(build)


def test_a_lost_node_may_repeat_any_of_its_work_later(build):
    class Haunted(Shuffling):
        def wait(self, seconds):
            for work in self.submitted:
                try:
                    self.run(part_worker.Request(work, []))
                except WorkerError:
                    late.append(work)  # Its part is in the journal by now, and deleted.
            return super().wait(seconds)

    late = []
    write_compressed()
    build(Haunted(workers=2, is_local=False))
    assert late and result("out") == unit_by_unit(build)


@pytest.mark.parametrize("ending", [".tokens", ".journal"])
def test_a_part_that_changes_on_the_disk_is_refused_and_done_again(build, ending):
    class Damaging(LastFirst):
        def submit(self, number, unit):
            if number == 2 and isinstance(unit.work, Join):
                path = unit.work.attempt.journal.with_suffix(ending)
                path.write_bytes(path.read_bytes()[:-1] + b"\xff")
            super().submit(number, unit)

    write_compressed()
    with pytest.raises(WorkerError, match="differs from what its node wrote"):
        build(Damaging())
    build(Shuffling())
    assert result("out") == unit_by_unit(build)


def test_processes_that_are_slow_or_die(build, tmp_path, monkeypatch):
    def dawdle_or_die(texts):
        if "f05" in texts:
            time.sleep(0.3)
        if "f530" in texts and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    write_compressed()
    monkeypatch.setattr("indexed.executors.cpus.usable_cpus", lambda: 4)
    options = {"tokenizer": "bytes", "json_keys": KEYS, "workers": 4}
    with monkeypatch.context() as patch:
        before_encoding(patch, dawdle_or_die)
        with pytest.raises(WorkerError, match="was killed"):
            indexed.preprocess("in", "out/o", **options)
        seen = []
        indexed.preprocess("in", "out/o", progress=seen.append, **options)
        assert seen[0].documents > 0
        assert result("out") == unit_by_unit(build)
