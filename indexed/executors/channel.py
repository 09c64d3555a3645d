"""Messages between a parent and the worker that it started, over their private socket pair."""

import pickle
import socket
from typing import Any


def send(channel: socket.socket, message: Any) -> None:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    channel.sendall(len(payload).to_bytes(8, "little"))
    channel.sendall(payload)


def receive(channel: socket.socket) -> Any:
    """The next message. Raises EOFError once the other side is gone."""
    return pickle.loads(_read(channel, int.from_bytes(_read(channel, 8), "little")))  # noqa: S301


def _read(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        # One system call for the whole message: a busy main thread rarely gives up the GIL.
        part = channel.recv(size - len(data), socket.MSG_WAITALL)
        if not part:
            raise EOFError
        data += part
    return data
