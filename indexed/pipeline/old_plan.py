"""Finishes what a run of release 0.1.0 was publishing when it was killed.

That release deleted the old index first and left a plan of its moves, so its commit cannot be undone.
"""

import os
from pathlib import Path

import msgspec

from indexed.format.paths import MASK_SUFFIX
from indexed.storage.commit import Staging
from indexed.storage.s3 import status_of


class _Move(msgspec.Struct):
    staged: str  # A name in the plan's folder.
    final: str
    commits: bool  # Whether it moves last, as an .idx does.
    stamp: tuple[int, int]  # The staged file's size and modification time.
    mark: str | None = None  # For a URL: what the uploaded object bears.
    replaces: str | None = None  # For a URL: the ETag of the object that was there before.


def finish_old_plan(plan: Path) -> bool:
    """Publish the files that are left. False if one was replaced since, so that the rest must not join it."""
    folder, moves = plan.parent, msgspec.json.decode(plan.read_bytes(), type=list[_Move])
    names = [os.path.splitext(move.final)[0].removesuffix(MASK_SUFFIX) for move in moves if move.commits]
    # Opening it undoes an earlier attempt at this, so it comes before any look at the files.
    with Staging(*names) as staging:
        if any(_was_replaced(folder, move) for move in moves):
            return False
        if left := [move for move in moves if (folder / move.staged).exists()]:
            staging.commit(
                {folder / move.staged: move.final for move in left if not move.commits},
                last={folder / move.staged: move.final for move in left if move.commits},
            )
    return True


def _was_replaced(folder: Path, move: _Move) -> bool:
    if move.mark:
        found = status_of(move.final)
        return found is not None and found.mark != move.mark and found.etag != move.replaces
    if (folder / move.staged).exists():
        return False
    if not os.path.exists(move.final):
        return True
    status = os.stat(move.final)
    return (status.st_size, status.st_mtime_ns) != move.stamp
