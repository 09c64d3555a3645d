"""Records finished units, so that a later run can go on from the last one."""

import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from indexed.format.index_writer import IndexSpool
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.journal import JournalWriter
from indexed.pipeline.ledger import Ledger
from indexed.pipeline.report import UnitReport
from indexed.pipeline.workspace import Workspace

_SYNC_SECONDS = 1.0


class Recorder:
    def __init__(self, journal: JournalWriter, ledger: Ledger, spools: list[IndexSpool]) -> None:
        self._journal = journal
        self.ledger = ledger
        self.spools = spools
        self.sync_error: OSError | None = None

    def add(self, report: UnitReport) -> None:
        if self.sync_error:
            raise self.sync_error
        self._journal.append(report)
        for spool, piece in zip(self.spools, report.pieces, strict=True):
            spool.add(piece.lengths, piece.sequences_per_document)
        self.ledger.add(report)


def _keep_syncing(
    space: Workspace, recorder: Recorder, descriptors: list[int], done: threading.Event
) -> None:
    """Sync beside the work. The last sync is then short, and so is the check when a job resumes."""
    try:
        while not done.wait(_SYNC_SECONDS):
            units = recorder.ledger.units
            for descriptor in descriptors:
                os.fsync(descriptor)
            space.synced.write_text(str(units))
    except OSError as error:
        # The system reports a lost write only once, so it must not end here.
        recorder.sync_error = error


@contextmanager
def recording(
    space: Workspace, fingerprint: Fingerprint, outputs: int, earlier: Iterable[UnitReport]
) -> Iterator[Recorder]:
    """A recorder that starts with the `earlier` units.

    It writes new files, since a run that lost this folder may still have the old ones open.
    """
    with ExitStack() as stack:
        scratch = space.folder / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        spools = [IndexSpool(scratch / str(output)) for output in range(outputs)]
        for spool in spools:
            stack.callback(spool.close)
        journal = stack.enter_context(open(scratch / "journal", "wb"))
        recorder = Recorder(JournalWriter(journal, fingerprint), Ledger(fingerprint.inputs, outputs), spools)
        for report in earlier:
            recorder.add(report)
        space.synced.unlink(missing_ok=True)
        os.replace(scratch / "journal", space.journal)
        space.stopped.unlink(missing_ok=True)

        descriptors = [stack.enter_context(open(space.tokens(n), "ab")).fileno() for n in range(outputs)]
        done = threading.Event()
        syncer = threading.Thread(
            target=_keep_syncing, args=(space, recorder, descriptors, done), daemon=True
        )
        syncer.start()
        try:
            yield recorder
        finally:
            done.set()
            syncer.join()
        if recorder.sync_error:
            raise recorder.sync_error
