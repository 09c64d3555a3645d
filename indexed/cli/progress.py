"""Progress on stderr: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from indexed.cli.terminal import tell

_LOG_SECONDS = 10.0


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
