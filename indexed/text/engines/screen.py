"""Find the texts that an accelerator must not see, for far less than it costs to encode them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from indexed.storage.cache import remembered
from indexed.text.engines.accelerators import Encode
from indexed.text.engines.rows import differing

# Up to this many, a search for each character beats one walk over the text.
FEW_CHARACTERS = 16
_BEYOND_ASCII = np.uint64(0xFF80_FF80_FF80_FF80)


class StringFinder:
    """Which texts hold one of some strings."""

    def __init__(self, strings: Iterable[str]) -> None:
        # A search for one character runs at memory speed, so try the rarest of each string first.
        groups: dict[str, list[str]] = {}
        for string in filter(None, strings):
            anchor = next((mark for mark in "|｜<[" if mark in string), string[0])
            groups.setdefault(anchor, []).append(re.escape(string))
        self._searches = {anchor: re.compile("|".join(group)).search for anchor, group in groups.items()}

    def find(self, texts: Sequence[str]) -> set[int]:
        return {
            index
            for anchor, search in self._searches.items()
            for index, text in enumerate(texts)
            if anchor in text and search(text)
        }


class CharacterScreen:
    """Tries each character on both tokenizers when it first occurs, so no table can go out of date."""

    def __init__(self, judges: tuple[Encode, Encode], *, composes: bool) -> None:
        self._judges = judges
        self._composes = composes
        self._agreed: set[str] = set()
        self._disputed: set[str] = set()
        # By UTF-16 unit. Surrogates stay in doubt, which sends the other planes to the sets above.
        self._in_doubt = np.ones(1 << 16, bool)
        self._in_doubt[:128] = False

    def find(self, texts: Sequence[str]) -> set[int]:
        """The texts that hold a disputed character beyond ASCII."""
        wide = [index for index, text in enumerate(texts) if not text.isascii()]
        encoded = [texts[index].encode("utf-16") for index in wide]
        encoded.append(bytes(-sum(map(len, encoded)) % 8))
        # Most of such a text is ASCII too, and four units at a time are dropped faster than one.
        groups = np.frombuffer(b"".join(encoded), np.uint64)
        units = groups.compress((groups & _BEYOND_ASCII) != 0).view(np.uint16)
        units = units[self._in_doubt.take(units)]
        # That codec is several times faster than the others, but starts each text with a byte order mark.
        marks = units == 0xFEFF
        characters = set(("\ufeff".encode("utf-16")[:2] + units[~marks].tobytes()).decode("utf-16"))
        if marks.sum() > len(wide):
            characters.add("\ufeff")
        self._learn(characters - self._agreed - self._disputed)
        present = characters & self._disputed
        if len(present) > FEW_CHARACTERS:
            return {index for index in wide if not present.isdisjoint(texts[index])}
        return {index for character in present for index in wide if character in texts[index]}

    def learn_basic_plane(self, description: Any) -> None:
        """Take the verdicts on the first 65,536 code points from the cache, and spare each worker the trials.

        `description` must cover all that the judges depend on.
        """
        codes = np.r_[128:0xD800, 0xE000:0x10000]

        def sweep() -> list[int]:
            self._learn(set(map(chr, codes.tolist())))
            return sorted(map(ord, self._disputed))

        disputed = remembered("characters", [description, self._composes, unicodedata.unidata_version], sweep)
        self._disputed.update(map(chr, disputed))
        self._in_doubt[codes] = False
        self._in_doubt[disputed] = True

    def disputed(self, characters: Sequence[str]) -> list[str]:
        # After a letter, a digit, punctuation and a tab, and between marks that it might reorder.
        template = "a{0}1{0}!{0}\t{0}" + " \u0345{0}\u0334" * self._composes
        texts = [template.format(character) for character in characters]
        ours, theirs = self._judges
        return [characters[row] for row in differing(ours(texts), theirs(texts))]

    def _learn(self, characters: set[str]) -> None:
        if not characters:
            return
        self._disputed.update(self.disputed(sorted(characters)))
        if self._composes:
            self._disputed.update(filter(_may_compose_lately, characters))
        agreed = characters - self._disputed
        self._agreed |= agreed
        self._in_doubt[[ord(character) for character in agreed if character <= "\uffff"]] = False


def _may_compose_lately(character: str) -> bool:
    """Pairs cannot all be tried. But Unicode never lets two old characters start to compose."""
    category = unicodedata.category(character)
    return unicodedata.ucd_3_2_0.category(character) == "Cn" and category[0] in "LMC"
