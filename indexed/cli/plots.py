"""Pictures of distributions."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from indexed.errors import MissingDependencyError, OptionError
from indexed.storage.atomic import atomic_write
from indexed.storage.places import refuse_inputs


def new_figure(path: str, *, inputs: Iterable[str]) -> Any:
    """Call this before long work. It checks that the picture can be made, and replaces none of `inputs`."""
    refuse_inputs([path], inputs)
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise MissingDependencyError.of("matplotlib", "--plot") from None
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise OptionError(f"--plot {path} must end in .png, .svg, .pdf or .jpg")
    return Figure(layout="constrained")


def save_histograms(
    figure: Any,
    path: str,
    histograms: Mapping[str, tuple[np.ndarray, np.ndarray]],
    *,
    x: str,
    y: str,
    log: bool = False,
) -> None:
    """One panel for each title's counts and bin edges."""
    figure.set_size_inches(8, 3 * len(histograms))
    for panel, (title, (counts, edges)) in enumerate(histograms.items(), 1):
        axes = figure.add_subplot(len(histograms), 1, panel)
        axes.stairs(counts, edges, fill=True)
        axes.set_title(title, parse_math=False)
        axes.set(xlabel=x, ylabel=y, xscale="log" if log else "linear")
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower())
