"""Build a dataset from this Python's own help topics and sources, and read a document back."""

import json
import sys
import sysconfig
import tokenize
from pathlib import Path
from pydoc_data.topics import topics

import indexed
from indexed.cli.main import main

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "demo")
folder.mkdir(exist_ok=True)
corpus = folder / "python.jsonl"

texts = list(topics.values())
for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
    with tokenize.open(path) as source:
        texts.append(source.read())
corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

flags = ["--input", str(corpus), "--output-prefix", str(folder / "python"), "--tokenizer", "bytes"]
print("$ indexed preprocess", *flags, "--append-eod --force", flush=True)
if status := main(["preprocess", *flags, "--append-eod", "--force"]):
    sys.exit(status)

data = indexed.MMapIndexedDataset(folder / "python_text_document")
print(f"\nDocument 0 of {len(data)} has {len(data[0])} tokens: {data[0][:8].tolist()} ...\n")
print(indexed.load_tokenizer("bytes").decode(data[0][:300]), "...")
