"""Running the command line, and reading what it wrote."""

import json
import subprocess
import sys
import time
from pathlib import Path

import indexed

ROOT = Path(__file__).resolve().parents[1]
PREPROCESS = [sys.executable, str(ROOT / "tools/preprocess_data.py")]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def write_jsonl(path, texts, key="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path


def stored_texts(prefix):
    """The documents of a dataset that the `bytes` tokenizer made without EODs."""
    data = indexed.MMapIndexedDataset(prefix)
    return [bytes(data.document(number).tolist()).decode() for number in range(len(data.doc_idx) - 1)]


def pair_bytes(prefix):
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return found
