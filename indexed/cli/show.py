"""`indexed show`."""

import argparse
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from indexed.audit.inspecting.show import (
    Documents,
    IdExport,
    StoredSequence,
    TextExport,
    character_offsets,
    chosen_documents,
    spelled_ids,
    visible_text,
)
from indexed.audit.wording import counted
from indexed.cli.data_flags import names_a_tokenizer, tokenizer_for
from indexed.cli.terminal import say, say_json, tell
from indexed.cli.tokenizer_flags import add_tokenizer_flags
from indexed.errors import OptionError, TokenizerError
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.recorded import reload_tokenizer
from indexed.tokenizer_identity import TokenizerIdentity

_FIRST_DOCUMENTS = 3
_OPEN, _CLOSE = "⟦", "⟧"
_ESCAPED_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser._negative_number_matcher = re.compile(r"-\d")  # Or `-3:` would pass for a flag.
    add = parser.add_argument
    add("prefix", metavar="PREFIX", help="a prefix, or a folder or glob, which is numbered as if merged")
    # With nargs="*", older Pythons take no numbers after a flag.
    add(
        "documents",
        nargs="+",
        metavar="N|A:B",
        help=f"numbers and ranges, as in Python (default: :{_FIRST_DOCUMENTS}; with --jsonl, all)",
    ).required = False
    add("--ids", action="store_true", help="print ids, and load no tokenizer")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print each sequence's ids, text and trained spans as JSON")
    add("--jsonl", action="store_true", help="export records that `indexed preprocess` reads back")
    add_tokenizer_flags(parser)
    parser.set_defaults(documents=[])


def _tokenizer(args: argparse.Namespace, documents: Documents) -> Tokenizer | None:
    if args.ids or not documents.holds_ids:
        return None
    if names_a_tokenizer(args):
        return tokenizer_for(args, documents.data)
    try:
        return reload_tokenizer(documents.manifest.tokenizer if documents.manifest else TokenizerIdentity())
    except TokenizerError as error:
        tell(f"Showing ids, since {error}.")
        return None


def _facts(sequence: StoredSequence, tokenizer: Tokenizer | None) -> dict[str, Any]:
    number, ids, mode, trained = sequence
    facts: dict[str, Any] = {"sequence": number, "ids": ids.tolist(), "text": None, "mode": mode}
    if ids.dtype.kind == "f":  # JSON has no number for nan or inf.
        facts["ids"] = [value if np.isfinite(value) else str(value) for value in facts["ids"]]
    facts["trained"] = trained and [{"tokens": span, "characters": None} for span in trained]
    if tokenizer and sequence.is_text:
        facts["text"] = visible_text(tokenizer, ids)
        if trained:
            offsets = iter(character_offsets(tokenizer, ids, chain.from_iterable(trained)))
            for span in facts["trained"]:
                span["characters"] = [next(offsets), next(offsets)]
    return facts


def _marked(sequence: StoredSequence, tokenizer: Tokenizer | None) -> str:
    """The sequence's text or ids, with its trained spans between marks that the text cannot hold."""
    ids, cuts = sequence.ids, list(chain.from_iterable(sequence.trained or []))
    if tokenizer and sequence.is_text:
        text, gap = visible_text(tokenizer, ids), ""
        if sequence.trained is None:
            return text
        edges = pairwise([0, *character_offsets(tokenizer, ids, cuts), len(text)])
        parts = [text[start:stop].translate(_ESCAPED_MARKS) for start, stop in edges]
    else:
        parts, gap = list(map(spelled_ids, np.split(ids, cuts))), " "
    parts[1::2] = [f"{_OPEN}{part}{_CLOSE}" for part in parts[1::2]]
    return gap.join(filter(None, parts))


def _lines(number: int, document: list[StoredSequence], tokenizer: Tokenizer | None) -> Iterator[str]:
    """Text is always indented further than the headings, so that it cannot pass for one."""
    heading = f"document {number}: {counted(sum(len(each.ids) for each in document), 'token')}"
    if len(document) > 1:
        heading += f" in {len(document):,} sequences"
    if document and document[0].trained is not None:
        trained = sum(stop - start for each in document for start, stop in each.trained or [])
        heading += f", {trained:,} of them {_OPEN}trained{_CLOSE}"
    yield heading
    labels = [f"{each.number}" + ("" if each.mode is None else f", mode {each.mode}") for each in document]
    if len(document) == 1 and document[0].mode is None:
        labels = [""]
    width = max(map(len, labels), default=0)
    for label, sequence in zip(labels, document, strict=True):
        for line in _marked(sequence, tokenizer).split("\n"):
            yield f"  {label:>{width}} | {line}" if width else f"  {line}"
            label = ""


def _export(documents: Documents, numbers: Iterable[int], tokenizer: Tokenizer | None) -> None:
    if documents.data.dtype.kind == "f":
        raise OptionError(
            f"--jsonl exports token ids, and this dataset holds {documents.data.dtype}: use --json"
        )
    append_eod = documents.manifest.options.get("append_eod") if documents.manifest else None
    export = TextExport(tokenizer, append_eod=append_eod) if tokenizer else IdExport(documents.data.dtype)
    count, changed, first_changed, lost = 0, 0, None, set()
    for number in numbers:
        document = documents.read(number)
        texts, is_exact = export.texts(document)
        say_json({"text": texts[0] if len(texts) == 1 else texts})
        count, changed = count + 1, changed + (not is_exact)
        if first_changed is None and not is_exact:
            first_changed = number
        lost |= {"the loss mask is" for each in document if each.trained is not None}
        lost |= {"the modes are" for each in document if each.mode is not None}
    tell(f"Exported {counted(count, 'document')}. To read them back, preprocess with {export.flags()}.")
    if changed:
        fix = (
            "--jsonl --ids keeps every id"
            if tokenizer
            else "preprocess takes no empty sequence or negative id"
        )
        tell(f"warning: {changed:,} would get other ids, the first being document {first_changed}: {fix}")
    for what in sorted(lost):
        tell(f"warning: {what} not in this export: use --json")


def run(args: argparse.Namespace) -> None:
    documents = Documents(args.prefix)
    ranges = [chosen_documents(word, documents.count) for word in args.documents]
    default = range(documents.count if args.jsonl else min(documents.count, _FIRST_DOCUMENTS))
    numbers, tokenizer = chain.from_iterable(ranges or [default]), _tokenizer(args, documents)
    if args.jsonl:
        _export(documents, numbers, tokenizer)
        return
    if not ranges:
        tell(f"Showing {len(default)} of {counted(documents.count, 'document')}.")
    if args.json:
        # One array, written a document at a time.
        print("[", end="")
        for place, number in enumerate(numbers):
            sequences = [_facts(sequence, tokenizer) for sequence in documents.read(number)]
            print(",\n" * bool(place) + json.dumps({"document": number, "sequences": sequences}), end="")
        say("]")
    else:
        for number in numbers:
            say("\n".join(_lines(number, documents.read(number), tokenizer)))
