"""Printing. Results go to stdout, and notes, errors and progress go to stderr."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from indexed.cli.spelling import respelled

# Control codes, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_LOG_SECONDS = 10.0


def printable(text: str) -> str:
    """`text` with everything escaped that a terminal would act on, bar tabs and newlines."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def bracketed(text: str) -> str:
    """Marks a part of a document. `escape_brackets` keeps the document itself from imitating that."""
    return f"⟦{text}⟧"


def escape_brackets(text: str) -> str:
    return text.replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")


def say(text: str = "") -> None:
    """For results. They may hold a user's documents, so nothing in them is respelled."""
    print(printable(text), flush=True)


def tell(text: str) -> None:
    """For notes, progress and errors, which must not mix with results."""
    print(printable(respelled(text)), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def as_json(value: Any) -> Any:
    """`json` would write a named tuple as a list."""
    if hasattr(value, "_asdict"):
        return {name: as_json(field) for name, field in value._asdict().items()}
    if isinstance(value, list) and value and hasattr(value[0], "_asdict"):
        return list(map(as_json, value))
    return value


class ProgressDisplay:
    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._bar: Any = None
        self._last_line = time.monotonic()

    def show(self, done: int, total: int | None, detail: str = "") -> None:
        if sys.stderr.isatty():
            self._draw(done, total, detail)
        elif time.monotonic() - self._last_line >= _LOG_SECONDS:
            self._last_line = time.monotonic()
            amount = f"{done / total:.1%}" if total else f"{done:,} {self._unit}"
            tell(f"{amount} done" + (f": {detail}" if detail else ""))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _draw(self, done: int, total: int | None, detail: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=total, initial=done, unit=self._unit, unit_scale=True, leave=False)
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(done - self._bar.n)


@contextmanager
def staged_progress(unit: str) -> Iterator[Callable[[int, int], None]]:
    """For work in stages, each of which counts up to a total of its own."""
    with closing(ProgressDisplay(unit)) as display:

        def show(done: int, total: int) -> None:
            display.show(done, total)
            if done == total:
                display.close()

        yield show
