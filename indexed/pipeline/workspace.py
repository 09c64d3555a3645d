"""The folder that holds a job's unfinished work."""

import errno
import fcntl
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from indexed.errors import OutputExistsError
from indexed.storage import s3
from indexed.storage.s3_upload import local_stand_in

_RUNS = "run-" + "[0-9a-f]" * 32


def local_root(work_folder: str) -> str:
    """The folder itself, or the local one that stands in for a URL."""
    if not s3.is_url(work_folder):
        return work_folder
    s3.status_of(work_folder)  # A wrong bucket shows before the work is done.
    return str(local_stand_in(work_folder))


class Workspace:
    """`ROOT/run-ID/`, where the ID belongs to this run alone.

    A run takes over earlier work by renaming its folder. Where the file system has no locks, a run
    that is still going thus loses its paths and fails before it can publish.
    """

    def __init__(self, root: str) -> None:
        self.root = Path(root).absolute()
        self.folder = self.root / f"run-{uuid.uuid4().hex}"
        self.journal = self.folder / "journal"
        self.synced = self.folder / "synced"  # How many of the journal's units are surely on the disk.
        self.stopped = self.folder / "stopped"  # Present if the last run ended on bad input.
        self.plan = self.folder / "publishing"

    def tokens(self, output: int) -> Path:
        return self.folder / f"{output}.tokens"

    def __enter__(self) -> "Workspace":
        self.root.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.root / "lock", "ab")
        try:
            self._take_lock()
            self._take_over()
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, suppress(OSError):
            self.folder.rmdir()
            (self.root / "lock").unlink()
            self._lock.close()  # NFS keeps a deleted file in its folder while it is open.
            self.root.rmdir()

    def clear(self) -> None:
        """Drop the work. The journal goes first, so that a kill here leaves no claim on it."""
        self.journal.unlink(missing_ok=True)
        self.plan.unlink(missing_ok=True)
        for path in self.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise self._busy() from None

    def _take_over(self) -> None:
        earlier = sorted(self.root.glob(_RUNS), key=lambda run: not (run / "journal").exists())
        try:
            earlier[0].rename(self.folder) if earlier else self.folder.mkdir()
        except FileNotFoundError:
            raise self._busy() from None
        # Of two runs that start together, at least one sees the other here.
        for other in self.root.glob(_RUNS):
            if other != self.folder:
                with suppress(FileNotFoundError):
                    shutil.rmtree(other.rename(self.folder / f"lost-{other.name}"))

    def _busy(self) -> OutputExistsError:
        return OutputExistsError(f"another run is working in {self.root}; wait for it, or end it")
