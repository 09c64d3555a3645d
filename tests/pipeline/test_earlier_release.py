"""Work that release 0.1.0 began or finished, on its engines and by its rules."""

import json
from contextlib import suppress

import pytest

import indexed
from indexed.errors import InputError, OutputExistsError
from indexed.pipeline.job import Job
from indexed.text.tokenizer.builders import Options, yuan_of_0_1_0
from indexed.text.tokenizer.load import build
from tests.commands import pair_bytes, write_jsonl
from tests.text.tokenizer.samples import train_sentencepiece

pytestmark = pytest.mark.usefixtures("small_units")
RECORDS = [f"the quick fox {number} <pad></s>" for number in range(100)]


def stop(progress):
    if progress.documents > 30:
        raise KeyboardInterrupt


@pytest.fixture
def model(tmp_path):
    return train_sentencepiece(tmp_path / "tokenizer.model")


@pytest.mark.parametrize("engine", ["gigatoken", "tokie", "reference"])
@pytest.mark.parametrize("bad_record", [False, True])
def test_a_job_of_another_engine_resumes(tmp_path, model, monkeypatch, engine, bad_record):
    source, seen = write_jsonl(tmp_path / "a.jsonl", RECORDS), []
    options = {"tokenizer": model, "workers": 1}
    if bad_record:
        source.write_text(source.read_text() + "{cut\n" + json.dumps({"text": "a"}))
    fingerprint = Job.fingerprint

    def on_old_engine(job):
        found = fingerprint(job)
        found.engine = engine
        return found

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt, InputError):
        patch.setattr(Job, "fingerprint", on_old_engine)
        progress = None if bad_record else stop
        indexed.preprocess(source, tmp_path / "o", engine="reference", progress=progress, **options)
    options["on_error"] = "skip" if bad_record else "stop"
    assert indexed.preprocess(source, tmp_path / "o", progress=seen.append, **options).engine == "kernels"
    assert seen[0].documents > 30
    indexed.preprocess(source, tmp_path / "whole", engine="reference", **options)
    assert pair_bytes(tmp_path / "o_text_document") == pair_bytes(tmp_path / "whole_text_document")


def test_yuans_two_rules_never_mix_and_old_data_still_opens(tmp_path, model, cli):
    source = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    old = build(yuan_of_0_1_0, Options(name=str(model)), type="Yuan", add_bos=None, eod=None)
    new = indexed.load_tokenizer(model, type="Yuan")
    assert (old.encode("</s>"), 2 in new.encode("</s>")) == ([2], False)
    options = {"workers": 1, "engine": "reference"}
    with suppress(KeyboardInterrupt):
        indexed.preprocess(source, tmp_path / "o", tokenizer=old, progress=stop, **options)
    with pytest.raises(OutputExistsError, match="the tokenizer differs"):
        indexed.preprocess(source, tmp_path / "o", tokenizer=new, **options)
    prefix = indexed.preprocess(source, tmp_path / "o", tokenizer=old, **options).datasets[0].prefix
    assert cli("verify", prefix)[0] == 0
    assert "<pad></s>" in cli("show", prefix, 0)[1]
    assert cli("show", prefix, 0, "--tokenizer", model, "--tokenizer-type", "Yuan")[::2] == (0, "")
