"""Moves a job's files to their final names, in a way that a later run can finish."""

import os
from pathlib import Path

import msgspec

from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.journal import read_fingerprint
from indexed.pipeline.workspace import Workspace
from indexed.storage.atomic import atomic_write, publish_together, sync
from indexed.storage.s3 import is_url, status_of
from indexed.storage.s3_upload import mark_of, upload_together


class _Move(msgspec.Struct):
    staged: str  # A name in the workspace, whose own path changes from run to run.
    final: str
    commits: bool
    stamp: tuple[int, int]
    mark: str | None = None  # For a URL: what the uploaded object bears,
    replaces: str | None = None  # and the ETag of the one that was there before.


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _carry_out(space: Workspace, moves: list[_Move]) -> None:
    files = {space.folder / move.staged: move.final for move in moves if not move.commits}
    commits = {space.folder / move.staged: move.final for move in moves if move.commits}
    if moves and (mark := moves[0].mark):
        upload_together(files, commits=commits, mark=mark)
    else:
        publish_together(files, commits=commits)
    space.clear()


def _was_replaced(space: Workspace, move: _Move) -> bool:
    if move.mark:
        status = status_of(move.final)
        return status is not None and status.mark != move.mark and status.etag != move.replaces
    if (space.folder / move.staged).exists():
        return False
    return not os.path.exists(move.final) or _stamp(Path(move.final)) != move.stamp


def publish_job(space: Workspace, files: dict[Path, str], *, commits: dict[Path, str]) -> None:
    moves = []
    mark = mark_of(files | commits) if any(map(is_url, (files | commits).values())) else None
    for staged, final in (files | commits).items():
        sync(staged)
        old = status_of(final) if mark else None
        place = final if mark else os.path.abspath(final)
        moves.append(
            _Move(staged.name, place, staged in commits, _stamp(staged), mark, old.etag if old else None)
        )
    with atomic_write(space.plan) as file:
        file.write(msgspec.json.encode(moves))
    _carry_out(space, moves)


def finish_publishing(space: Workspace, job: Fingerprint) -> bool:
    """Complete what a killed run was publishing. True if that was this very job."""
    if not space.plan.exists():
        return False
    earlier = read_fingerprint(space.journal)
    moves = msgspec.json.decode(space.plan.read_bytes(), type=list[_Move])
    if any(_was_replaced(space, move) for move in moves):
        space.clear()  # Someone has replaced a file since, and the rest must not join it.
        return False
    _carry_out(space, [move for move in moves if (space.folder / move.staged).exists()])
    return earlier is not None and job.difference(earlier) is None
