"""The manifest of a merged dataset, joined from those of its parts."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from indexed.errors import IndexedWarning, OptionError
from indexed.format.index import Index
from indexed.format.manifest import (
    Input,
    LineMark,
    Manifest,
    Skipped,
    Tables,
    Totals,
    file_blocks,
    manifest_of,
    read_tables,
    write_manifest,
)
from indexed.format.shards import check_complete, stem_of

Part = tuple[str, Manifest]


def manifests_to_join(parts: Sequence[Index]) -> list[Part] | None:
    """Each part's prefix and manifest, or None if one has none. Refuses a mix of tokenizers."""
    check_complete([part.prefix for part in parts])
    known = [(part.prefix, manifest) for part in parts if (manifest := manifest_of(part))]
    for prefix, manifest in known[1:]:
        first_prefix, first = known[0]
        if manifest.tokenizer.get("hash") != first.tokenizer.get("hash"):
            raise OptionError(
                f"{first_prefix} and {prefix} were made with different tokenizers or tokenizer options "
                f"({first.tokenizer.get('name')}, {manifest.tokenizer.get('name')}). "
                "If their ids do mean the same, move one manifest away"
            )
    _check_shards_agree(known)
    if len({manifest.options.get("append_eod") for _, manifest in known}) > 1:
        warnings.warn("only some of these datasets were made with --append-eod", IndexedWarning, stacklevel=3)
    return known if len(known) == len(parts) else None


def _check_shards_agree(parts: list[Part]) -> None:
    """Shards of one name must come from one command, and those of one command must have one name."""
    firsts: dict[str, tuple[str, dict[str, Any]]] = {}
    stems: dict[str, str] = {}
    for prefix, manifest in parts:
        if (stem := stem_of(prefix)) is None:
            continue
        options = {name: value for name, value in manifest.options.items() if name != "shard"}
        first, first_options = firsts.setdefault(stem, (prefix, options))
        for name in sorted(options.keys() | first_options.keys()):
            if options.get(name) != first_options.get(name):
                raise OptionError(f"{first} and {prefix} come from different commands: {name} differs")
        if (other := stems.setdefault(repr(options), stem)) != stem:
            raise OptionError(
                f"{other} and {stem} hold the same documents: pick one, as in 'FOLDER/{stem}_shard-*'"
            )


def _joined_inputs(parts: list[Part]) -> tuple[list[Input], list[tuple[int, int]]]:
    """The inputs, with a file that shards divided made whole again.

    Also, for each part, the number of its first input, and the lines of that input in earlier parts.
    """
    inputs: list[Input] = []
    starts = []
    for _, manifest in parts:
        own, start = manifest.inputs, (len(inputs), 0)
        if (
            inputs
            and own
            and (before := inputs[-1].share)
            and (share := own[0].share)
            and before[1] == share[0]
        ):
            head = inputs.pop()
            start, joined = (len(inputs), head.lines), (before[0], share[1])
            sums = {
                name: getattr(head, name) + getattr(own[0], name)
                for name in ("documents", "skipped", "lines")
            }
            own = [
                msgspec.structs.replace(head, share=None if joined == (0, head.size) else joined, **sums),
                *own[1:],
            ]
        starts.append(start)
        inputs += own
    return inputs, starts


def _skipped(parts: list[Part], starts: list[tuple[int, int]]) -> Iterator[Skipped]:
    for (prefix, _), (first_input, lines) in zip(parts, starts, strict=True):
        for number, line, cause in read_tables(prefix).skipped:
            yield Skipped(first_input + number, line + lines * (number == 0), cause)


def _line_marks(parts: list[Part], starts: list[tuple[int, int]]) -> Iterator[LineMark]:
    documents = 0
    for (prefix, manifest), (_, lines) in zip(parts, starts, strict=True):
        for document, line, exact in read_tables(prefix).line_marks:
            yield LineMark(
                documents + document, line + lines * (document < manifest.inputs[0].documents), exact
            )
        documents += manifest.totals.documents


def write_joined_manifest(path: Path, parts: list[Part], staged_idx: Path) -> Path:
    manifests = [manifest for _, manifest in parts]
    first = manifests[0]
    engines = sorted({manifest.engine["name"] for manifest in manifests})
    inputs, starts = _joined_inputs(parts)
    head = Manifest(
        dtype=first.dtype,
        tokenizer=first.tokenizer,
        engine=first.engine if len(engines) == 1 else {"name": ", ".join(engines), "reason": None},
        options={
            name: value
            for name, value in first.options.items()
            if not name.startswith("shard")
            and all(manifest.options.get(name) == value for manifest in manifests)
        },
        totals=Totals(
            *map(sum, zip(*(msgspec.structs.astuple(each.totals) for each in manifests), strict=True))
        ),
        inputs=inputs,
    )
    # Carried over, not computed again, so that damage to a part still shows in the merged dataset.
    token_blocks = (block for prefix, _ in parts for block in read_tables(prefix).bin_blocks)
    with open(path, "wb") as file:
        write_manifest(
            file,
            head,
            Tables(
                _skipped(parts, starts), _line_marks(parts, starts), token_blocks, file_blocks(staged_idx)
            ),
        )
    return path
