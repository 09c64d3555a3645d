"""The parent's handle on one worker process."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from indexed.errors import WorkerError
from indexed.executors.channel import receive, send

# A fresh interpreter, because forking is unsafe once a library has started threads, and
# multiprocessing's spawn would run the user's script again.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from indexed.executors.worker import serve; serve(int(sys.argv[1]))"
)

# There is a worker for each CPU already.
SINGLE_THREADED = {
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
# glibc would hand each unit's buffers back to the system, and fault their pages in again for the next.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}


class WorkerProcess:
    """A worker, and two threads that keep its messages from ever blocking the parent."""

    def __init__(self, deliver: Callable[["WorkerProcess", str, int, Any], None]) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(True)
        # The worker inherits the mask, so Ctrl-C reaches the parent alone, which then ends it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path)],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    env=_KEEP_FREED_MEMORY | dict(os.environ) | SINGLE_THREADED,
                )
            self._outbox: SimpleQueue[Any] = SimpleQueue()
            self._deliver = deliver
            threading.Thread(target=self._send_all, daemon=True).start()
            self._receiver = threading.Thread(target=self._receive_all, daemon=True)
            self._receiver.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def post(self, kind: str, number: int, value: Any) -> None:
        self._outbox.put((kind, number, value))

    def begin_to_kill(self) -> None:
        self._process.kill()

    def kill(self) -> None:
        self.begin_to_kill()
        self._process.wait()
        self._outbox.put(None)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._receiver.join()
        self._channel.close()

    def _send_all(self) -> None:
        try:
            for message in iter(self._outbox.get, None):
                send(self._channel, message)
        except OSError:
            pass  # The worker is gone, which the receiver reports.
        except Exception as error:
            self._deliver(self, "fatal", -1, error)

    def _receive_all(self) -> None:
        try:
            while True:
                self._deliver(self, *receive(self._channel))
        except (EOFError, OSError):
            self._deliver(self, "fatal", -1, WorkerError(self._cause_of_death()))
        except Exception as error:
            self._deliver(self, "fatal", -1, error)

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        worker = f"worker process {self._process.pid}"
        if status == -signal.SIGKILL:
            return f"{worker} was killed, perhaps for lack of memory; if so, lower `workers`"
        if status < 0:
            return f"{worker} died: {signal.strsignal(-status)}"
        return f"{worker} ended with status {status}"
