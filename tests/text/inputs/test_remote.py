import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import datasets
import fsspec
import huggingface_hub
import pytest
from moto.server import ThreadedMotoServer

import indexed
from indexed.errors import InputError, MissingFileError, OptionError
from indexed.format.manifest import read_manifest
from indexed.text.inputs.opening import open_inputs
from tests.commands import stored_texts
from tests.text.inputs.samples import NAMES, TEXTS, read, write


def test_a_web_server_without_ranges(tmp_path):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        for name in ("a.jsonl", "a.json.gz", "a.csv"):
            write(tmp_path / name)
            assert read(f"{root}/{name}?signature=x") == TEXTS
        assert open_inputs(f"{root}/a.csv?signature=x")[0][0].label == f"{root}/a.csv"
        with pytest.raises(InputError, match=r"absent\.jsonl.*404"):
            read(f"{root}/absent.jsonl")
        server.shutdown()


def test_an_unreachable_url(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a.jsonl"
        with pytest.raises(InputError, match=f"cannot read {url}"):
            indexed.preprocess(url, tmp_path / "o", tokenizer="bytes")
    assert not list(tmp_path.iterdir())


def test_s3(tmp_path, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    try:
        s3 = fsspec.filesystem("s3")
        s3.mkdir("inputs")
        for name in NAMES:
            s3.pipe(f"inputs/in/{name}", write(tmp_path / name).read_bytes())
        indexed.preprocess("s3://inputs/in", tmp_path / "o", tokenizer="bytes", workers=2)
        assert stored_texts(tmp_path / "o_text_document") == TEXTS * len(NAMES)
        [source], _ = open_inputs("s3://inputs/*/*.parquet")
        assert source.version == s3.info(source.path)["ETag"].strip('"')
        assert not source.has_changed()
        with pytest.raises(MissingFileError, match=r"\*\.txt"):
            read("s3://inputs/*.txt")
    finally:
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        server.stop()


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_a_saved_dataset(tmp_path, offline):
    splits = {"train": TEXTS, "test": TEXTS[:3]}
    saved = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": t}) for name, t in splits.items()}
    )
    saved.save_to_disk(tmp_path / "d", num_shards={"train": 3, "test": 1})
    assert read(tmp_path / "d") == TEXTS
    assert read(f"hf:{tmp_path}/d", split="test") == read(tmp_path / "d/test") == TEXTS[:3]
    with pytest.raises(OptionError, match="the splits are 'train', 'test'"):
        read(tmp_path / "d", split="val")


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv"])
def test_a_repository_is_loaded_at_the_commit_that_the_manifest_records(
    tmp_path, monkeypatch, offline, ending
):
    (folder := tmp_path / "repository").mkdir()
    write(folder / f"train.{ending}", TEXTS[:2])
    write(folder / f"validation.{ending}")
    load, commit = datasets.load_dataset_builder, "c0ffee"
    commits, folders = {("lab/stories", "v1"): commit}, {("lab/stories", commit): str(folder)}
    monkeypatch.setattr(
        huggingface_hub.HfApi,
        "dataset_info",
        lambda _, name, revision: SimpleNamespace(sha=commits[name, revision]),
    )
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda name, config, revision: load(folders[name, revision], config)
    )

    options = {"split": "validation", "dataset_revision": "v1"}
    indexed.preprocess("hf:lab/stories", tmp_path / "o", tokenizer="bytes", workers=1, **options)

    assert stored_texts(tmp_path / "o_text_document") == TEXTS
    assert read_manifest(tmp_path / "o_text_document").options["datasets"] == [
        {"name": "lab/stories", "config": "default", "split": "validation", "revision": commit}
    ]
