"""Writing to a terminal or a log."""

import json
import re
import sys
from typing import Any

from indexed.errors import with_flags

# Control codes, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with everything escaped that a terminal would act on, bar tabs and newlines."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def tell(text: str) -> None:
    """For notes, progress and errors, which must not mix with results."""
    print(printable(with_flags(text)), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(value), flush=True)
