import os
import sys
from pathlib import Path

import indexed
from tests.commands import ROOT, pair_bytes, run, write_jsonl
from tests.models import GPT2, folder


def test_the_array_gives_the_bytes_of_one_job(tmp_path, cli):
    corpus = tmp_path / "my corpus"
    for number in range(6):
        write_jsonl(corpus / f"{number % 2}/{number}.jsonl", [f"text {n}" for n in range(number)])
    settings = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "INPUT": str(corpus),
        "OUTPUT": str(tmp_path / "web"),
        "TOKENIZER": str(folder(GPT2)),
        "SLURM_CPUS_PER_TASK": "1",
        "SLURM_ARRAY_TASK_COUNT": "2",
    }
    for number, status_of_verify in (("1", 1), ("0", 0)):
        script = ROOT / "examples/preprocess.sbatch"
        result = run("bash", script, env=settings | {"SLURM_ARRAY_TASK_ID": number})
        assert result.returncode == 0, result.stderr
        assert cli("verify", tmp_path / "web")[0] == status_of_verify
    indexed.preprocess(corpus, tmp_path / "one", tokenizer=folder(GPT2), append_eod=True, workers=1)
    merged = indexed.merge(tmp_path / "web", tmp_path / "merged")
    assert pair_bytes(merged) == pair_bytes(tmp_path / "one_text_document")
