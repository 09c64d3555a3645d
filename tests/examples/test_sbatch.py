import os
import sys
from pathlib import Path

import indexed
from tests.commands import ROOT, pair_bytes, run, write_jsonl
from tests.models import GPT2, folder


def test_the_array_and_its_merge_give_the_bytes_of_one_job(tmp_path):
    corpus = write_jsonl(tmp_path / "my corpus.jsonl", [f"text {n}" for n in range(50)])
    settings = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "INPUT": str(corpus),
        "OUTPUT": str(tmp_path / "web"),
        "TOKENIZER": str(folder(GPT2)),
        "SLURM_CPUS_PER_TASK": "1",
        "SLURM_ARRAY_TASK_COUNT": "2",
    }
    for number, *words in (["1"], ["0"], ["0", "merge"]):
        script = ROOT / "examples/preprocess.sbatch"
        result = run("bash", script, *words, env=settings | {"SLURM_ARRAY_TASK_ID": number})
        assert result.returncode == 0, result.stderr
    indexed.preprocess(corpus, tmp_path / "one", tokenizer=folder(GPT2), append_eod=True, workers=1)
    assert pair_bytes(tmp_path / "web") == pair_bytes(tmp_path / "one_text_document")
