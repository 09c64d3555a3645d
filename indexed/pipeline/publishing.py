"""Moves a job's files to their final names, in a way that a later run can finish."""

import os
from pathlib import Path

import msgspec

from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.journal import read_fingerprint
from indexed.pipeline.workspace import Workspace
from indexed.storage.atomic import atomic_write, publish_together, sync


class _Move(msgspec.Struct):
    staged: str  # A name in the workspace, whose own path changes from run to run.
    final: str
    commits: bool
    stamp: tuple[int, int]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _carry_out(space: Workspace, moves: list[_Move]) -> None:
    publish_together(
        {space.folder / move.staged: move.final for move in moves if not move.commits},
        commits={space.folder / move.staged: move.final for move in moves if move.commits},
    )
    space.clear()


def publish_job(space: Workspace, files: dict[Path, str], *, commits: dict[Path, str]) -> None:
    moves = []
    for staged, final in (files | commits).items():
        sync(staged)
        moves.append(_Move(staged.name, os.path.abspath(final), staged in commits, _stamp(staged)))
    with atomic_write(space.plan) as file:
        file.write(msgspec.json.encode(moves))
    _carry_out(space, moves)


def finish_publishing(space: Workspace, job: Fingerprint) -> bool:
    """Complete what a killed run was publishing. True if that was this very job."""
    if not space.plan.exists():
        return False
    earlier = read_fingerprint(space.journal)
    moves = msgspec.json.decode(space.plan.read_bytes(), type=list[_Move])
    moved = [move for move in moves if not (space.folder / move.staged).exists()]
    if any(not os.path.exists(move.final) or _stamp(Path(move.final)) != move.stamp for move in moved):
        space.clear()  # Someone has replaced a file since, and the rest must not join it.
        return False
    _carry_out(space, [move for move in moves if move not in moved])
    return earlier is not None and job.difference(earlier) is None
