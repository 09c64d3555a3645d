"""The manifest of a merged dataset, joined from those of its parts."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from indexed.format.joinable import Part
from indexed.format.manifest import (
    Input,
    LineMark,
    Manifest,
    Skipped,
    Tables,
    Totals,
    file_blocks,
    read_tables,
    write_manifest,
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
