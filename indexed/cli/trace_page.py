"""Traced samples as one HTML file, which needs no script and no network."""

import html
from collections.abc import Iterable, Iterator, Sequence

from indexed.cli.terminal import printable
from indexed.cli.trace_text import TracedSample, piece_title, sample_title, segments
from indexed.storage.atomic import atomic_write

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: color-mix(in srgb, CanvasText 62%, Canvas) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: .5rem }
body > p { margin: .2rem 0; color: var(--faint) }
details { margin-top: 1.5rem; content-visibility: auto; contain-intrinsic-size: auto 40rem }
summary { font-weight: 600; cursor: pointer }
.bar { display: flex; gap: 2px; height: 8px; margin: .5rem 0 }
.bar i { min-width: 1px; background: var(--hue); border-radius: 2px }
section, .bar i { --hue: #3b82c4 }
section:nth-of-type(3n+2), .bar i:nth-of-type(3n+2) { --hue: #2a9d78 }
section:nth-of-type(3n), .bar i:nth-of-type(3n) { --hue: #a064c8 }
.bar i.padding { background: #8884 }
section { margin: .5rem 0; padding: .5rem .8rem; border-left: 4px solid var(--hue); border-radius: 4px;
  background: color-mix(in srgb, var(--hue) 7%, Canvas) }
h2 { margin: 0 0 .3rem; font-size: .8rem; font-weight: 500; color: var(--faint) }
.text { font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap; overflow: clip;
  unicode-bidi: plaintext }
mark { background: #ffd84d; color: #000; border-radius: 2px }
</style>
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _sample(sample: TracedSample) -> Iterator[str]:
    yield f'<details open><summary>{_text(sample_title(sample))}</summary>\n<div class="bar">'
    yield from (f'<i style="flex:{piece.length}"></i>' for piece in sample.pieces)
    if sample.padding:
        yield f'<i class="padding" style="flex:{sample.padding}"></i>'
    yield "</div>\n"
    for piece in sample.pieces:
        yield f'<section><h2>{_text(piece_title(piece))}</h2><div class="text">'
        for number, segment in enumerate(map(_text, segments(piece))):
            yield f"<mark>{segment}</mark>" if number % 2 else segment
        yield "</div></section>\n"
    yield "</details>\n"


def write_page(path: str, title: str, notes: Sequence[str], samples: Iterable[TracedSample]) -> None:
    with atomic_write(path) as file:
        file.write(f"{_HEAD}<title>{_text(title)}</title>\n<h1>{_text(title)}</h1>\n".encode())
        file.writelines(f"<p>{_text(note)}</p>\n".encode() for note in notes)
        file.writelines("".join(_sample(sample)).encode() for sample in samples)
