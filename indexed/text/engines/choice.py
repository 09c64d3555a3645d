"""Which engine a job runs on."""

import platform
from dataclasses import dataclass

from indexed.errors import OptionError
from indexed.storage.cache import remembered
from indexed.text.engines.accelerators import ACCELERATORS
from indexed.text.engines.encoder import REVISION, AcceleratedEncoder, Encoder
from indexed.text.engines.probe import probe
from indexed.text.engines.structures import Structure
from indexed.text.tokenizer.base import Tokenizer
from indexed.version import __version__


@dataclass(frozen=True)
class EngineChoice:
    """The decision of the parent process, in a form that travels to the workers."""

    tokenizer: Tokenizer
    name: str = "reference"
    reason: str | None = None  # Why this is the slow engine.
    library: str | None = None
    disputed_strings: tuple[str, ...] = ()

    def start(self) -> Encoder:
        if self.library and (backend := self.tokenizer.backend()):
            return AcceleratedEncoder(self.tokenizer, Structure(backend), self.library, self.disputed_strings)
        return Encoder(self.tokenizer)


def choose_engine(tokenizer: Tokenizer, mode: str = "auto") -> EngineChoice:
    """The fastest engine that is known to give `tokenizer`'s ids."""
    if mode == "reference":
        return EngineChoice(tokenizer, reason="`engine='reference'` was given")
    if mode != "auto":
        raise OptionError(f"`engine` is {mode!r}: use 'auto' or 'reference'")
    installed = {library: _installed_version(library) for library in (*ACCELERATORS, "tokenizers")}
    description = [tokenizer.describe().hash, installed, platform.machine(), __version__, REVISION]
    verdict = remembered("engines", description, lambda: probe(tokenizer, installed))
    library = verdict["library"]
    if library is None:
        return EngineChoice(tokenizer, reason=verdict["reason"])
    name = f"{library} {installed[library]}"
    return EngineChoice(tokenizer, name, None, library, tuple(verdict["disputed_strings"]))


def _installed_version(library: str) -> str | None:
    from importlib import metadata  # Slow to import, and workers never need it.

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
