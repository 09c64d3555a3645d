import gzip
import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pytest

from indexed.errors import InputError
from indexed.text.inputs import web
from indexed.text.inputs.opening import open_inputs
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.sources import Source
from indexed.text.inputs.units import extent, plan_units
from tests.text.inputs.samples import TEXTS, read, write


class Handler(BaseHTTPRequestHandler):
    """Each GET takes the next of `server.faults`: a status, "cut", "stall" or a function to call."""

    def do_HEAD(self):
        self.answer(None)

    def do_GET(self):
        server = self.server
        server.gets.append((self.path, self.headers["Range"]))
        fault = server.faults.pop(0) if server.faults else None
        body = self.answer(fault() if callable(fault) else fault)
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
        if fault == "stall":
            self.rfile.read()

    def answer(self, fault):
        whole = body = self.server.files[urlsplit(self.path).path]
        status = 200
        if isinstance(fault, int):
            status, body = fault, b""
        elif self.headers["Range"] and self.server.serves_ranges:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            status, body = 206, body[int(first) : int(last or len(body)) + 1]
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": hash(whole), **self.server.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(web, "FIRST_PAUSE_SECONDS", 0.0001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        names = ("a.jsonl", "a.jsonl.gz", "a.jsonl.xz", "a.parquet")
        server.files = {f"/{name}": write(tmp_path / name).read_bytes() for name in names}
        server.gets, server.faults, server.headers, server.serves_ranges = [], [], {}, True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def texts_of(source, **span):
    reader = UnitReader(ReadOptions())
    return [
        text
        for unit in plan_units(source, ReadOptions(), size=500, **span)
        for text in reader(unit).columns[0]
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_busy_server_is_asked_again(server, name):
    server.faults = [503, 429, 500]
    assert read(f"{server.url}/{name}") == TEXTS
    assert not server.faults


@pytest.mark.parametrize(("status", "requests"), [(503, web.ATTEMPTS), (403, 1)])
def test_a_lasting_refusal_is_named(server, status, requests):
    server.faults = [status] * 20
    with pytest.raises(InputError, match=rf"cannot read .*a\.jsonl.*{status}"):
        read(f"{server.url}/a.jsonl")
    assert len(server.gets) == requests


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_broken_download_goes_on(server, name, serves_ranges):
    server.faults, server.serves_ranges = ["cut", 503, "cut"], serves_ranges
    assert read(f"{server.url}/{name}") == TEXTS
    assert len(server.gets) == 4


def test_only_silence_has_a_time_limit(server, monkeypatch):
    assert web.web_options()["client_kwargs"]["timeout"].total is None
    monkeypatch.setattr(web, "SILENCE_SECONDS", 0.3)
    server.faults = ["stall"]
    assert read(f"{server.url}/a.jsonl") == TEXTS
    assert server.gets[1] == ("/a.jsonl", f"bytes={len(server.files['/a.jsonl']) // 2}-")


def test_a_download_does_not_go_on_in_another_version(server):
    server.faults = [
        "cut",
        lambda: server.files.update({"/a.jsonl": server.files["/a.jsonl"].replace(b"end", b"new")}),
    ]
    with pytest.raises(InputError, match="changed while it was being read"):
        read(f"{server.url}/a.jsonl")


def test_a_proxy_is_used(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a.jsonl"
        assert read(url) == TEXTS
    assert server.gets == [(url, None)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.xz"])
def test_a_declared_compression_is_undone_once(server, name):
    server.headers = {"Content-Encoding": "gzip"}
    if not name.endswith(".gz"):
        server.files[f"/{name}"] = gzip.compress(server.files[f"/{name}"])
    assert read(f"{server.url}/{name}") == TEXTS


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_span_takes_one_request_from_its_start(server, tmp_path, serves_ranges):
    server.serves_ranges = serves_ranges
    [remote, local], reading = open_inputs([f"{server.url}/a.jsonl", tmp_path / "a.jsonl"])
    assert extent(remote, reading) == local.size
    line = server.files["/a.jsonl"].index(b"\n", 1000) + 1
    for start in (line - 1, line, line + 1, local.size - 1):
        server.gets.clear()
        span = {"start": start, "stop": min(start + 3000, local.size)}
        assert texts_of(remote, **span) == texts_of(local, **span)
        assert server.gets == [("/a.jsonl", f"bytes={start - 1}-")]


def test_a_file_on_the_hub_is_one_stream(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert fsspec.filesystem("hf").endpoint == server.url
    commit, data = "c" * 40, server.files["/a.jsonl"]
    entry = {"type": "file", "path": "a.jsonl", "size": len(data), "oid": "1"}
    path = f"/datasets/lab/web/resolve/{commit}/a.jsonl"
    server.files = {
        path: data,
        f"/api/datasets/lab/web/tree/{commit}": json.dumps([entry]).encode(),
        f"/api/datasets/lab/web/revision/{commit}": json.dumps({"id": "lab/web"}).encode(),
    }
    assert (
        texts_of(Source.described(f"hf://datasets/lab/web@{commit}/a.jsonl", None, len(data), "1")) == TEXTS
    )
    assert [get for get in server.gets if "resolve" in get[0]] == [(path, None)]
