"""What runs in a Ray worker process."""

import gc
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from indexed.errors import IndexedError, MissingFileError
from indexed.executors.worker import portable, start_task

# Ray reuses a process for many units. Only the latest task is kept.
_started: dict[str, Callable[[Any], Any]] = {}


def run_unit(task_id: str, pickled_task: np.ndarray, unit: Any) -> tuple[str, Any]:
    """An error is returned, since Ray would wrap a raised one in a type of its own."""
    try:
        if task_id not in _started:
            _started.clear()
            gc.unfreeze()
            _started[task_id] = start_task(pickled_task.tobytes())
        return "result", _started[task_id](unit)
    except Exception as error:
        return "error", error_of_node(error)


def error_of_node(error: Exception) -> Exception:
    """`portable(error)`, but a missing file is blamed on this node's view of the file system."""
    if isinstance(error, FileNotFoundError) and error.filename and not isinstance(error, IndexedError):
        return MissingFileError(
            f"the node {socket.gethostname()} cannot see {error.filename}. Every node needs the inputs "
            "and the output's folder at the same paths: put them on a shared file system"
        )
    return portable(error)
