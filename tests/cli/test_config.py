import pytest

from tests.commands import stored_texts, write_jsonl


@pytest.fixture
def job(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", ["one", "two"], key="no")
    write_jsonl(tmp_path / "b.jsonl", ["three"], key="no")

    def call(text, *flags):
        (tmp_path / "job.yaml").write_bytes(text.encode())
        return cli("preprocess", "--config", "job.yaml", *flags)

    return call


LINES = ["input: [a.jsonl, b.jsonl]", "json-keys: no", "output_prefix: 010", "tokenizer: bytes", "force: no"]
CONFIG = "\ufeff" + "\r\n".join(LINES) + "\r\n"


def test_the_file_holds_the_flags(job):
    assert job(CONFIG + "max_documents:\n")[0] == 0
    assert stored_texts("010_no_document") == ["one", "two", "three"]


def test_a_flag_wins_over_the_file(job):
    job(CONFIG, "--input", "b.jsonl", "--output_prefix=o")
    assert stored_texts("o_no_document") == ["three"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("inptu: a", "no option 'inptu'"),
        ("force: maybe", "true or false"),
        ("input: {a: b}", "a value or a list"),
        ("input: [", "not valid YAML"),
        ("- a", "option: value"),
        (CONFIG + "workers: many", "--workers"),
    ],
)
def test_mistakes_are_named(job, text, cause):
    status, _, errors = job(text)
    assert status != 0
    assert cause in errors
