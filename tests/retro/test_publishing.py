"""A build replaces the project as a whole, or leaves it as it was."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from indexed.errors import IndexedError, MissingFileError, OptionError, OutputExistsError
from indexed.retro import Project, RetroDataset, build
from indexed.retro.chunks import database_key
from indexed.retro.tasks import TASKS
from tests.app_writers import embed, without_workers
from tests.datasets import write_dataset

KEEP = {"index_delete_training_embeddings": False, "index_delete_added_codes": False}


OPTIONS = {"embedder": embed, "index_str": "IVF2,Flat"}


@pytest.fixture(autouse=True)
def _in_this_process():
    with without_workers():
        yield


def write_text(prefix, seed=0):
    rng = np.random.default_rng(seed)
    return write_dataset(prefix, [[rng.integers(97, 123, 40)] for _ in range(20)])


def project_in(folder, data, **changes):
    settings = {"seq_length": 16, "chunk_length": 8, "split": "1", "block_size": 60, "doc_block_size": 12}
    return Project(folder, data, tokenizer="bytes", bert_tokenizer="bytes", **settings | changes)


@pytest.fixture
def project(tmp_path):
    return project_in(tmp_path / "project", write_text(tmp_path / "text"))


def items(project):
    return [{name: value.tolist() for name, value in item.items()} for item in RetroDataset(project.folder)]


def hidden(project):
    return list(project.folder.rglob(".*"))


def published(project):
    paths = [path for path in project.folder.rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in paths if "/." not in str(path)[len(str(project.folder)) :]}


class Counter:
    """A `progress` that counts the blocks made, and can fail at one of them."""

    def __init__(self, fail_at=None):
        self.blocks, self._fail_at = 0, fail_at

    def __call__(self, done, total):
        self.blocks += 1
        if self.blocks == self._fail_at:
            raise KeyboardInterrupt


@pytest.mark.parametrize("keep", [{}, KEEP])
def test_a_failed_rebuild_leaves_the_project_and_resumes(project, tmp_path, keep):
    build(project, **OPTIONS, **keep)
    before, old_items = published(project), items(project)
    changed = replace(project, chunk_length=4, doc_block_size=7, block_size=110)
    fresh = replace(changed, folder=tmp_path / "fresh")
    build(fresh, progress=(whole := Counter()), **OPTIONS, **keep)

    for _ in range(whole.blocks):  # Each run makes one more block, through all four tasks.
        with pytest.raises(KeyboardInterrupt):
            build(changed, progress=Counter(fail_at=1), **OPTIONS, **keep)
        assert published(project) == before
    assert items(project) == old_items

    build(changed, progress=(rest := Counter()), **OPTIONS, **keep)
    assert rest.blocks == 0
    assert items(project) == items(fresh) != old_items
    assert not hidden(project)
    for area in ("db", "index"):
        ours, expected = (
            {path.relative_to(one.folder) for path in (one.folder / area).rglob("*")}
            for one in (project, fresh)
        )
        assert ours == expected


def test_shards_change_nothing_until_their_task_is_finished(project, tmp_path):
    build(project, **OPTIONS)
    changed = replace(project, chunk_length=4)
    for task in TASKS:
        before = published(project)
        for shard in ("1/2", "0/2"):
            build(changed, tasks=task, shard=shard, **OPTIONS)
        assert published(project) == before
        if task != TASKS[0]:
            build(changed, tasks=TASKS[0], **OPTIONS)  # An earlier task must not delete the shards' work.
        build(changed, tasks=task, progress=(rest := Counter()), **OPTIONS)
        assert rest.blocks == 0
    build(fresh := replace(changed, folder=tmp_path / "fresh"), **OPTIONS)
    assert items(project) == items(fresh)
    assert not hidden(project)


def test_a_last_task_publishes_the_unfinished_work_that_it_rests_on(project, tmp_path):
    build(project, **OPTIONS)
    changed = replace(project, chunk_length=4)
    fresh = replace(changed, folder=tmp_path / "fresh")
    build(fresh, tasks="db-build,index-build", progress=(earlier := Counter()), **OPTIONS)
    build(fresh, **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        build(changed, progress=Counter(fail_at=earlier.blocks + 1), **OPTIONS)

    build(changed, tasks="query-neighbors", **OPTIONS)

    assert items(project) == items(fresh)
    assert not hidden(project)


def test_the_earlier_settings_still_build_after_a_failure_and_clear_its_work(project, caplog):
    build(project, **OPTIONS)
    before = published(project)
    with pytest.raises(KeyboardInterrupt):
        build(replace(project, chunk_length=4), progress=Counter(fail_at=4), **OPTIONS)
    build(project, tasks="query-neighbors", progress=(rest := Counter()), **OPTIONS)
    assert (rest.blocks, published(project), hidden(project)) == (0, before, [])
    assert "Deleting unfinished db-build blocks" in caplog.text


def test_an_open_dataset_gives_its_own_build_or_an_error(project):
    build(project, **OPTIONS)
    dataset, expected = RetroDataset(project.folder), items(project)
    pickled = pickle.dumps(dataset)
    build(replace(project, chunk_length=4), **OPTIONS)
    assert [item["neighbor_tokens"].tolist() for item in dataset] == [e["neighbor_tokens"] for e in expected]
    with pytest.raises(IndexedError, match="was replaced"):
        pickle.loads(pickled)[0]


def test_data_is_known_by_its_tokens_and_not_by_its_path_or_time(project, tmp_path):
    build(project, **OPTIONS)
    expected = items(project)
    for suffix in (".bin", ".idx"):
        os.utime(tmp_path / f"text{suffix}", (1, 1))
        shutil.copy(tmp_path / f"text{suffix}", tmp_path / f"copy{suffix}")
    for name in ("text", "copy"):
        build(project_in(project.folder, tmp_path / name), progress=(made := Counter()), **OPTIONS)
        assert (made.blocks, items(project), hidden(project)) == (0, expected, [])

    write_text(tmp_path / "copy", seed=1)
    with pytest.raises(MissingFileError, match="other data or settings"):
        RetroDataset(project.folder)


def test_two_datasets_with_the_same_tokens_each_get_their_blocks(tmp_path):
    project = project_in(tmp_path / "project", [write_text(tmp_path / name) for name in "ab"])
    build(project, tasks="db-build", workers=1)
    assert len(list(project.db_dir.glob("individual/*/*.hdf5"))) == 4


def test_the_keys_are_those_of_the_first_release(project):
    name = build(project, **OPTIONS | {"index_str": "Flat"})["neighbor_dirs"]["train"]
    assert database_key(project) == "ff5b4f7c1c975342a6c8cdc49ae371a3"
    assert name.startswith("train_b8dc98fdf1a6e43c")


def test_another_programs_config_and_an_input_are_never_replaced(project):
    project.folder.mkdir()
    project.config_path.write_text(foreign := json.dumps({"model_type": "bert"}))
    with pytest.raises(OutputExistsError, match="not a Retro project's"):
        build(project, **OPTIONS)
    assert [path.read_text() for path in project.folder.iterdir()] == [foreign]

    project.config_path.unlink()
    (embeddings := project.index_dir / "train_emb").mkdir(parents=True)
    with pytest.raises(OptionError, match="its own input"):
        build(project_in(project.folder, write_text(embeddings / "train_1.000")), **OPTIONS)

    shutil.rmtree(embeddings)
    embeddings.mkdir()
    (notes := embeddings / "notes.txt").write_text("mine")
    build(project, **OPTIONS)
    assert notes.read_text() == "mine"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    write_text(tmp_path / "text")
    build(project_in("~/project", "~/text", cache_dir="~/cache"), **OPTIONS)
    assert len(RetroDataset("~/project")) == 49
    assert list((tmp_path / "cache").iterdir()) and not list(Path.cwd().iterdir())
