"""Downloads over HTTP, through fsspec's aiohttp session."""

import asyncio
import io
from typing import Any

FIRST_PAUSE_SECONDS = 0.25
# A wrong address should show within seconds, but a busy server is given a minute.
CONNECT_ATTEMPTS, ATTEMPTS = 4, 9
SILENCE_SECONDS = 120.0
_LONGEST_PAUSE_SECONDS = 300
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# A web server must send the stored bytes.
_HEADERS = {"Accept-Encoding": "identity"}


def web_options() -> dict[str, Any]:
    """The arguments of fsspec's `HTTPFileSystem`."""
    from aiohttp import ClientTimeout

    session = {
        # By default aiohttp gives a whole download five minutes.
        "timeout": ClientTimeout(total=None, sock_connect=30, sock_read=SILENCE_SECONDS),
        "trust_env": True,  # Obeys http_proxy, https_proxy and no_proxy.
        "middlewares": (_retry,),
    }
    return {"headers": _HEADERS, "client_kwargs": session}


async def _retry(request: Any, send: Any) -> Any:
    """aiohttp has no setting for retries, and leaves them to a middleware."""
    from aiohttp import ClientConnectionError

    for attempt in range(1, ATTEMPTS):
        pause = FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
        try:
            response = await send(request)
        except ClientConnectionError:
            if attempt >= CONNECT_ATTEMPTS:
                raise
        else:
            if response.status not in _PASSING_STATUSES:
                return response
            if (asked := response.headers.get("Retry-After", "")).isdecimal():
                pause = max(pause, min(int(asked), _LONGEST_PAUSE_SECONDS))
            response.close()
        await asyncio.sleep(pause)
    return await send(request)


def _validator(response: Any) -> str | None:
    return response.headers.get("ETag") or response.headers.get("Last-Modified")


class Download(io.RawIOBase):
    """A URL's bytes from `offset` on, in one request. If that breaks off, another asks for the rest.

    The bytes are as they were sent: `content_encoding` names the compression that the server declared.
    """

    _file: Any = None

    def __init__(self, system: Any, url: str, offset: int) -> None:
        self._system, self._url, self._position = system, url, offset
        self._request()
        self._version = _validator(self._file.r)
        self.content_encoding = self._file.r.headers.get("Content-Encoding", "").lower().removeprefix("x-")

    def _request(self) -> None:
        if self._file is not None:
            self._file.close()
        headers = _HEADERS | ({"Range": f"bytes={self._position}-"} if self._position else {})
        # Any size spares fsspec a request for it, and a stream does not use it.
        self._file = self._system.open(
            self._url, "rb", block_size=0, size=1, headers=headers, auto_decompress=False
        )
        # A server need not serve ranges, and then sends the file from its start.
        self._unwanted = 0 if self._file.r.status == 206 else self._position

    def _next(self, size: int) -> bytes:
        while self._unwanted and (passed := self._file.read(min(self._unwanted, 1 << 20))):
            self._unwanted -= len(passed)
        return self._file.read(size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        from aiohttp import ClientError

        breaks = 0
        while True:
            try:
                data = self._next(len(buffer))
                break
            except (ClientError, asyncio.TimeoutError):
                breaks += 1
                # Without a version, the rest might be that of another file.
                if self._version is None or breaks == CONNECT_ATTEMPTS:
                    raise
                self._request()
                if _validator(self._file.r) != self._version:
                    raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()
