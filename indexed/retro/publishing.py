"""Where a build keeps its unfinished work, and the commit that makes that work part of the project.

No task writes over the project. Its files go to a hidden work folder, where a later run or another
shard finds them. When all the tasks of a call are done, one commit moves them in, with config.json last.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from indexed.errors import OptionError, OutputExistsError
from indexed.retro.project import Project, read_config
from indexed.storage.atomic import remove_if_empty
from indexed.storage.cache import content_key
from indexed.storage.commit import Staging, recover
from indexed.storage.locks import FileLock

log = logging.getLogger(__name__)

TASKS = ("db-build", "index-train", "index-add", "query-neighbors")


@dataclass
class Changes:
    """What a build adds to the project, replaces in it and removes from it."""

    moves: dict[Path, Path] = field(default_factory=dict)  # From a work folder to the final path.
    texts: dict[Path, bytes] = field(default_factory=dict)  # The content of small files.
    removals: list[Path] = field(default_factory=list)

    def __or__(self, other: "Changes") -> "Changes":
        return Changes(self.moves | other.moves, self.texts | other.texts, self.removals + other.removals)


def work_root(project: Project, task: str) -> Path:
    """Beside the task's results, since db/, index/ or query/ may be a link to another disk."""
    return project.folder / task.partition("-")[0] / f".{task}.partial"


def work_folder(project: Project, task: str, description: Any) -> Path:
    """Each `description` has its own folder, so that runs with other settings leave this work alone."""
    return work_root(project, task) / content_key(description)


def _check_replaceable(project: Project) -> None:
    if project.config_path.exists() and "retro_block_size" not in read_config(project.folder):
        raise OutputExistsError(
            f"{project.config_path} is not a Retro project's, and would be replaced: choose another `folder`"
        )
    work_roots = [work_root(project, task).resolve() for task in TASKS]
    embeddings = (project.index_dir / "train_emb").resolve()
    for data in project.datasets:
        for shard in data.shards:
            path = Path(shard.index.bin.path).resolve()
            is_embeddings = path.parent == embeddings and path.match("train_?.???.bin")
            if is_embeddings or any(map(path.is_relative_to, work_roots)):
                raise OptionError(f"the build would replace its own input {path}: move it to data/")


@contextmanager
def building(project: Project, *, exclusive: bool) -> Iterator[None]:
    """Undo a commit that was killed, and check that the folder may be written.

    Builds that will publish are `exclusive`: they take turns, since each relies on files that the
    other would replace. Shards only add to the work folders, so any number of them run at once.
    """
    lock = FileLock(project.folder / ".build.lock")
    try:
        if exclusive:
            project.folder.mkdir(parents=True, exist_ok=True)
            if not lock.try_acquire():
                log.warning("Waiting for another build of this project, which holds %s", lock.path)
                lock.acquire(float("inf"))
        recover(project.config_path)
        _check_replaceable(project)
        yield
    finally:
        lock.release()


def publish(
    project: Project,
    changes: Changes,
    *,
    last_task: str = TASKS[0],
    neighbor_dirs: Mapping[str, str] | None = None,
) -> None:
    """Commit `changes` and config.json. Then drop the work folders of all tasks up to `last_task`."""
    config = project.config_text(neighbor_dirs)
    texts = {path: text for path, text in changes.texts.items() if not _holds(path, text)}
    replaced = [*changes.moves.values(), *texts, *changes.removals]
    with Staging(project.config_path, *_names_on_other_disks(project, replaced)) as staging:
        if replaced or not _holds(project.config_path, config):
            moves = dict(changes.moves)
            for path, text in texts.items():
                staged = work_root(project, TASKS[0]) / path.name
                staged.parent.mkdir(parents=True, exist_ok=True)
                staged.write_bytes(text)
                moves[staged] = path
            (staging.folder / "config").write_bytes(config)
            last = {staging.folder / "config": project.config_path}
            staging.commit(moves, last=last, remove=changes.removals)
    _clean_up(project, TASKS[: TASKS.index(last_task) + 1])


def _holds(path: Path, text: bytes) -> bool:
    return path.is_file() and path.read_bytes() == text


def _names_on_other_disks(project: Project, replaced: Sequence[Path]) -> set[Path]:
    """A commit renames each old file aside, so it needs a staging folder on that file's disk."""
    disk = project.folder.stat().st_dev
    folders = {path.parent for path in replaced if path.exists()}
    return {folder / "retro" for folder in folders if folder.stat().st_dev != disk}


def _clean_up(project: Project, tasks: Sequence[str]) -> None:
    for task in tasks:
        if (root := work_root(project, task)).exists():
            if any(root.glob("*/*.hdf5")):
                log.warning("Deleting unfinished %s blocks that this build does not use", task)
            shutil.rmtree(root, ignore_errors=True)  # Whatever stays, the next build tries again.
    for pattern in ("train_emb/blocks", "train_emb", "*/*/add_codes"):
        for folder in list(project.index_dir.glob(pattern)):
            remove_if_empty(folder)
