"""The main loop of a local worker process."""

import gc
import importlib
import os
import pickle
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from indexed.errors import IndexedError, WorkerError
from indexed.executors.base import Paused
from indexed.executors.channel import receive, send


def _listen(channel: socket.socket, inbox: SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(receive(channel))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    # Without its parent a worker has nothing to finish, even in the middle of a unit.
    os._exit(1)


def portable(error: Exception) -> Exception:
    """An error that the parent can raise. A bug keeps its traceback, which pickling would drop."""
    if isinstance(error, IndexedError | OSError):
        return error
    return WorkerError(f"a worker failed:\n{''.join(traceback.format_exception(error))}")


@contextmanager
def _loading() -> Iterator[None]:
    # What a task loads stays for good, so the collector would only waste time on it.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start_task(pickled_task: bytes) -> Callable[[Any], Any]:
    with _loading():
        return pickle.loads(pickled_task).start()  # noqa: S301


def serve(descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    pickled_task = b""
    run: Callable[[Any], Any] | None = None
    paused: dict[int, Paused] = {}
    while True:
        kind, number, value = inbox.get()
        if kind == "import":
            with _loading():
                importlib.import_module(value)
            continue
        if kind == "task":
            pickled_task, run = value, None
            continue
        try:
            run = run or start_task(pickled_task)
            result = run(value) if kind == "unit" else paused.pop(number).resume(value)
            if isinstance(result, Paused):
                paused[number] = result
                send(channel, ("question", number, result.question))
            else:
                send(channel, ("result", number, result))
        except Exception as error:
            try:
                send(channel, ("error", number, portable(error)))
            except ConnectionError:
                return
