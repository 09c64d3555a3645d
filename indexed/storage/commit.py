"""Replacing several files at once: all of them or none, whatever stops the writer.

A commit first stores its plan. On a disk it then moves the old files aside and the new ones in, so it
can be undone until the last has moved. Object storage has no rename, so there it is finished instead.
The writer does that itself after Ctrl-C or an error, and the next writer does it after a kill.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from indexed.errors import IndexedError, OptionError, OutputExistsError
from indexed.storage import s3
from indexed.storage.atomic import (
    PLAN,
    StagingFolder,
    StrPath,
    acquire_in_hidden_folder,
    hidden_folder,
    owner_lock,
    publish,
    remove_abandoned,
    remove_if_empty,
    sync,
)
from indexed.storage.locks import FileLock
from indexed.storage.places import absolute
from indexed.storage.s3_upload import local_stand_in, mark_of, upload_together

# How long a writer waits for another's commit. Only an upload takes more than a moment.
PATIENCE_SECONDS = 600.0
# Without file locks, a commit that another machine began this long ago is taken to be dead.
_EXPIRY_SECONDS = 300.0
# In a name's hidden folder: the path of the staging folder whose commit is replacing that name.
_POINTER = "committing"


class _Move(msgspec.Struct):
    """One file's part in a commit. Local paths are relative to the plan, so the output can be moved."""

    final: str
    staged: str | None = None  # None if the old file is only removed.
    size: int | None = None  # Of the new file.
    is_last: bool = False
    old: str | None = None  # Where the old file is kept meanwhile, or the old object's ETag.


class _Plan(msgspec.Struct):
    moves: list[_Move]
    mark: str | None = None  # For object storage: what each new object bears.


class Staging:
    """A hidden folder to write in, and the commit that publishes its files.

    `names` are what is being written, such as datasets' prefixes, as local paths or s3:// URLs. Any
    number of writers can stage one name at a time, and their commits take turns. Opening first cleans up
    after any writer of these names that was killed.
    """

    def __init__(self, *names: StrPath) -> None:
        self._names: list[str] = []
        self._roots: list[Path] = []
        self._folders: dict[Path, StagingFolder] = {}
        self._is_remote = s3.is_url(names[0])
        if self._is_remote:
            s3.status_of(os.fspath(names[0]))  # A wrong bucket shows before the work is done.
        self.add(*names)
        self.folder = self.folder_beside(names[0])

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete what was not committed, and the old files that a commit replaced."""
        with ExitStack() as stack:
            for folder in self._folders.values():
                stack.callback(folder.close)

    def add(self, *names: StrPath) -> None:
        """Let the commit cover these names too."""
        self._names += map(absolute, names)
        if odd := next((name for name in self._names if s3.is_url(name) != self._is_remote), None):
            raise OptionError(f"{self._names[0]} and {odd} must both be local, or both be in object storage")
        self._roots = sorted({hidden_folder(_local_name(name)) for name in self._names})
        if any(map(os.path.exists, self._roots)):
            with self._turn():
                pass

    def folder_beside(self, name: StrPath) -> Path:
        """A staging folder on the file system of one of the names."""
        local = _local_name(absolute(name))
        if local.parent not in self._folders:
            self._folders[local.parent] = StagingFolder(local)
        return self._folders[local.parent].path

    def commit(
        self,
        files: Mapping[Any, StrPath],
        *,
        last: Mapping[Any, StrPath],
        remove: Iterable[StrPath] = (),
        check: Callable[[], None] | None = None,
    ) -> None:
        """Publish files or local folders, given as staged: final, and delete the paths in `remove`.

        A reader takes the files in `last`, such as an .idx, as proof that the others are complete. So
        the old ones are removed first, as are those in `remove` with the same ending, and the new ones appear
        last, in the order given. `check` runs once no other writer can commit, and may raise to refuse.
        `remove` is read after it.

        Staged files need not lie in `folder`. If a commit on a disk is undone, they return to their place.
        """
        if not self._is_remote:
            for staged in (*files, *last):
                _sync_tree(staged)
        with self._turn():
            if check is not None:
                check()
            pairs = [*((None, path) for path in remove), *files.items(), *last.items()]
            moves = [self._move(n, staged, absolute(final)) for n, (staged, final) in enumerate(pairs)]
            endings = {Path(final).suffix for final in last.values()}
            for move, (staged, final) in zip(moves, pairs, strict=True):
                move.is_last = Path(final).suffix in endings if staged is None else staged in last
            moves.sort(key=lambda move: move.is_last)
            plan = _Plan(moves, mark_of([*files, *last]) if self._is_remote else None)
            try:
                if self._is_remote:
                    _upload(self.folder, plan, lambda: self._store(plan))
                else:
                    self._store(plan)
                    _rename(self.folder, plan)
                (self.folder / PLAN).unlink()
            except s3.StorageError:
                raise  # The requests were retried already. The next writer finishes the upload.
            except BaseException:
                _settle_after_failure(self.folder)
                raise
            finally:
                if not os.path.exists(self.folder / PLAN):
                    for root in self._roots:
                        with suppress(OSError):
                            (root / _POINTER).unlink()

    def _move(self, number: int, staged: StrPath | None, final: str) -> _Move:
        move = _Move(final)
        if staged is not None:
            move.staged, move.size = _relative(staged, self.folder), _size(staged)
        if self._is_remote:
            status = s3.status_of(final, attempts=s3.TRANSFER_ATTEMPTS)
            move.old = status.etag if status else None
            return move
        move.final = _relative(final, self.folder)
        if os.path.lexists(final):
            if os.path.isdir(final) and staged is not None and not os.path.isdir(staged):
                raise OutputExistsError(f"{final} is a folder, so no file can be written under that name")
            beside = next((name for name in self._names if Path(name).parent == Path(final).parent), None)
            folder = self.folder if beside is None else self.folder_beside(beside)
            move.old = _relative(folder / f"replaced-{number}", self.folder)
        elif staged is not None:
            Path(final).parent.mkdir(parents=True, exist_ok=True)
        return move

    def _store(self, plan: _Plan) -> None:
        for root in self._roots:
            (root / _POINTER).write_bytes(os.fsencode(_relative(self.folder, root)))
            sync(root / _POINTER)
            sync(root)
        draft = self.folder / f"{PLAN}.draft"
        draft.write_bytes(_encoded(plan))
        publish(draft, self.folder / PLAN)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold every name's lock, with no earlier commit left half done."""
        with ExitStack() as stack:
            for root in self._roots:  # They are sorted, so two writers cannot wait for each other.
                lock = FileLock(root / "lock", expires_after=_EXPIRY_SECONDS)
                stack.callback(remove_if_empty, root)
                stack.callback(lock.release)
                if not acquire_in_hidden_folder(lock, PATIENCE_SECONDS):
                    raise _busy(lock)
            for root in self._roots:
                _recover(root)
            for root in self._roots:
                remove_abandoned(root)
            yield


def was_interrupted(name: StrPath) -> bool:
    """Whether a commit of this local name has begun and not ended."""
    return os.path.exists(hidden_folder(_local_name(absolute(name))) / _POINTER)


def names_being_replaced(root: str) -> list[str]:
    """The files beside this hidden folder that an unfinished commit may have moved out of sight."""
    real = Path(os.path.realpath(root))
    try:
        folder = Path(_at(real, os.fsdecode((real / _POINTER).read_bytes())))
        moves = _read_plan(folder).moves
    except OSError:
        return []
    finals = (Path(_at(folder, move.final)) for move in moves if move.staged and move.old)
    return [final.name for final in finals if final.parent == real.parent]


def recover(name: StrPath) -> None:
    """Restore one version of a name whose writer was killed in its commit. Otherwise nothing is written."""
    if was_interrupted(name):
        Staging(name).close()


def _local_name(name: str) -> Path:
    return _real(local_stand_in(name) if s3.is_url(name) else name)


def _real(path: StrPath) -> Path:
    """The same entry of the same folder, with no link on the way. The entry itself may be a link."""
    return Path(os.path.realpath(Path(path).parent), Path(path).name)


def _relative(path: StrPath, folder: Path) -> str:
    return os.path.relpath(_real(path), folder)


def _size(path: StrPath) -> int | None:
    return None if os.path.isdir(path) else os.lstat(path).st_size


def _sync_tree(path: StrPath) -> None:
    for folder, subfolders, names in os.walk(path):
        for name in (*subfolders, *names):
            sync(os.path.join(folder, name))
    sync(path)


def _encoded(plan: _Plan) -> bytes:
    # Unlike msgspec, json can store a file name that is not UTF-8.
    return json.dumps(msgspec.to_builtins(plan)).encode()


def _busy(lock: FileLock) -> OutputExistsError:
    return OutputExistsError(f"another writer has held {lock.path} for too long: wait for it, or end it")


def _recover(root: Path) -> None:
    try:
        pointer = os.fsdecode((root / _POINTER).read_bytes())
    except FileNotFoundError:
        return
    folder = Path(os.path.normpath(root / pointer))
    if pointer and os.path.exists(folder / PLAN):
        # The commit may cover other names, whose writers find the same plan.
        lock = owner_lock(folder, expires_after=_EXPIRY_SECONDS)
        try:
            if not acquire_in_hidden_folder(lock, PATIENCE_SECONDS):
                raise _busy(lock)
            _settle(folder)
        finally:
            lock.release()
        remove_abandoned(folder.parent)
    (root / _POINTER).unlink()


def _settle_after_failure(folder: Path) -> None:
    """An error here must not hide the first one. The plan stays, and the next writer tries again."""
    while True:
        try:
            with suppress(OSError, IndexedError):
                _settle(folder)
            return
        except KeyboardInterrupt:
            if not os.path.exists(folder / PLAN) or _read_plan(folder).mark:
                raise  # An upload may take long, but a few renames are worth waiting for.


def _read_plan(folder: Path) -> _Plan:
    return msgspec.convert(json.loads((folder / PLAN).read_bytes()), _Plan)


def _settle(folder: Path) -> None:
    """Leave all the old files or all the new ones, and drop the plan. It can itself be interrupted."""
    if not os.path.exists(folder / PLAN):
        return
    plan = _read_plan(folder)
    if plan.mark:
        _finish_upload(folder, plan)
    else:
        _undo_renames(folder, plan)
    (folder / PLAN).unlink()


def _at(folder: Path, relative: str) -> str:
    return os.path.normpath(folder / relative)


def _sync_outputs(folder: Path, plan: _Plan) -> None:
    for parent in {os.path.dirname(_at(folder, move.final)) for move in plan.moves if move.staged}:
        sync(parent)


def _rename(folder: Path, plan: _Plan) -> None:
    for move in reversed(plan.moves):
        if move.old:
            os.replace(_at(folder, move.final), _at(folder, move.old))
    for is_last in (False, True):
        _sync_outputs(folder, plan)  # After a power cut too, no proof stands beside other files.
        for move in plan.moves:
            if move.staged and move.is_last == is_last:
                os.replace(_at(folder, move.staged), _at(folder, move.final))
    _sync_outputs(folder, plan)


def _undo_renames(folder: Path, plan: _Plan) -> None:
    def exists(relative: str | None) -> bool:
        return relative is not None and os.path.lexists(_at(folder, relative))

    # What has a final name now, although the old file of that name is out of the way.
    arrived = [move for move in plan.moves if exists(move.final) and (move.old is None or exists(move.old))]
    if any(
        move.staged is None or exists(move.staged) or _size(_at(folder, move.final)) != move.size
        for move in arrived
    ):
        return  # Another program has written there since, and its files must stay as they are.
    if len(arrived) == sum(move.staged is not None for move in plan.moves):
        return  # The commit was complete, and readers may already have opened the new files.
    for move in reversed(arrived):
        staged = _at(folder, move.staged or "")
        if not os.path.isdir(os.path.dirname(staged)):
            staged = _at(folder, f"withdrawn-{plan.moves.index(move)}")
        os.replace(_at(folder, move.final), staged)
    for is_last in (False, True):
        with suppress(OSError):  # A full disk must not keep the old files from coming back.
            _sync_outputs(folder, plan)
        for move in plan.moves:
            if move.old and exists(move.old) and move.is_last == is_last:
                os.replace(_at(folder, move.old), _at(folder, move.final))
    with suppress(OSError):
        _sync_outputs(folder, plan)


def _upload(folder: Path, plan: _Plan, before_replacing: Callable[[], None] = lambda: None) -> None:
    new = [(_at(folder, move.staged), move) for move in plan.moves if move.staged]
    upload_together(
        {staged: move.final for staged, move in new if not move.is_last},
        commits={staged: move.final for staged, move in new if move.is_last},
        stale=[move.final for move in reversed(plan.moves) if move.old and not move.staged],
        mark=plan.mark or "",
        before_replacing=before_replacing,
    )


def _finish_upload(folder: Path, plan: _Plan) -> None:
    found = [(move, s3.status_of(move.final)) for move in plan.moves]
    is_untouched = all((status and status.etag) == move.old for move, status in found)
    is_complete = all(status and status.mark == plan.mark for move, status in found if move.staged)
    is_taken_over = any(
        status and status.mark != plan.mark and status.etag != move.old for move, status in found
    )
    has_files = all(os.path.exists(_at(folder, move.staged)) for move in plan.moves if move.staged)
    if has_files and not (is_untouched or is_complete or is_taken_over):
        _upload(folder, plan)
