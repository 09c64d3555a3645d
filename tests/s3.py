"""A real S3 server on loopback. Import `s3_server` and `bucket` into a test module to use them."""

import os
import threading
import uuid
from pathlib import Path

import pytest

from indexed.storage import s3


def read_bytes(path):
    return s3.request("get_object", str(path))["Body"] if s3.is_url(path) else Path(path).read_bytes()


def settings(endpoint):
    """The environment in which every S3 client, in any process, talks to `endpoint` alone."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="session")
def s3_server():
    """The server's URL."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """`s3://NAME` of a new, empty bucket, with the environment pointing at its server."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in settings(s3_server).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("INDEXED_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("INDEXED_STAGING_DIR", raising=False)
    s3fs.S3FileSystem.clear_instance_cache()  # A cached client remembers its endpoint.
    name = f"test-{uuid.uuid4().hex}"
    s3fs.S3FileSystem().mkdir(name)
    yield f"s3://{name}"
    s3fs.S3FileSystem.clear_instance_cache()


class Faults:
    """Each request is logged, then shown to `rule`, which may give a status, "ExpiredToken" or "cut"."""

    def __init__(self, app):
        self.app, self.log, self.rule = app, [], lambda method, path: None

    def __call__(self, environ, start_response):
        call = environ["REQUEST_METHOD"], f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}".rstrip("?")
        self.log.append(call)
        fault = self.rule(*call)
        if isinstance(fault, int):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{fault} Injected", [("Content-Length", "0")])
            return []
        if fault == "ExpiredToken":
            start_response("403 Injected", [])
            return [b"<Error><Code>ExpiredToken</Code></Error>"]
        body = b"".join(self.app(environ, start_response))
        return [body[: len(body) // 2] if fault == "cut" else body]


@pytest.fixture
def faults(bucket, monkeypatch):
    """Moves the environment to a second server for the same buckets, which fails on demand."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    app = Faults(DomainDispatcherApplication(create_backend_app))
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in settings(f"http://127.0.0.1:{server.port}").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("indexed.storage.s3.FIRST_PAUSE_SECONDS", 0.001)
    yield app
    server.shutdown()
    server.server_close()
