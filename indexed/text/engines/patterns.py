"""Turns a pre-tokenizer's regular expression into the table that the `scan` kernel runs.

The automaton follows a backtracking matcher's priorities, so it finds the same matches. What a class such
as `\\p{L}` holds is asked of the reference library itself, whatever version of Unicode that has.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from indexed.text.engines.stages import CODE_POINTS, Scan, Unsupported
from indexed.text.kernels import ACCEPT, BACKTRACK, CUT, ENDS_GAP, GAP_STATE, START_STATE

# From the text of a class, such as `[^\s\p{L}]`, to the code points at which its ranges start and stop.
Members = Callable[[str], list[int]]

_MAX_NODES, _MAX_STATES, _MAX_CLASSES = 5000, 2000, 255
_ESCAPE = re.compile(r"\\(?:[pPx]\{[^}]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[sSdDwWrntf]|[^0-9A-Za-z<>])")
_QUANTIFIER = re.compile(r"(?:([?*+])|\{(\d+)(,?)(\d*)\})([?+]?)")
_GROUP = re.compile(r"\((?:\?(?:i?:|[=!]))?(?!\?)")
# Ignoring case, Oniguruma lets ß or a ligature match ss, st, ff, fi or fl, even across groups.
_FOLDED_PAIRS = re.compile(r"s(?:\(\?i?:|[()])*[st]|f(?:\(\?i?:|[()])*[fil]", re.IGNORECASE)


class _Character(NamedTuple):
    members: str


class _Ahead(NamedTuple):
    """The next character is, or is not, in a class. At the end of the text, `or_end` decides."""

    members: str
    wanted: bool
    or_end: bool


class _Sequence(NamedTuple):
    parts: list[Any]


class _Choice(NamedTuple):
    options: list[Any]


class _Repeat(NamedTuple):
    body: Any
    least: int
    most: int | None
    is_lazy: bool = False


class _Parser:
    """`is_oniguruma` tells `tokenizers`' dialect from tiktoken's. They differ in `$` and `{1,3}+`."""

    def __init__(self, pattern: str, *, is_oniguruma: bool) -> None:
        self._pattern, self._at, self._is_oniguruma = pattern, 0, is_oniguruma

    def parse(self) -> Any:
        tree = self._choice(ignores_case=False)
        if self._at < len(self._pattern):
            raise self._refusal()
        return tree

    def _refusal(self) -> Unsupported:
        return Unsupported(f"its pattern has {self._pattern[self._at : self._at + 12]!a}")

    def _next(self) -> str:
        return self._pattern[self._at : self._at + 1]

    def _take(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        if found := expression.match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _choice(self, *, ignores_case: bool) -> Any:
        options: list[list[Any]] = [[]]
        while self._next() not in ("", ")"):
            if self._next() == "|":
                self._at += 1
                options.append([])
            else:
                options[-1].append(self._repeated(self._item(ignores_case), ignores_case))
        sequences = [parts[0] if len(parts) == 1 else _Sequence(parts) for parts in options]
        return sequences[0] if len(sequences) == 1 else _Choice(sequences)

    def _item(self, ignores_case: bool) -> Any:
        start = self._at
        if group := self._take(_GROUP):
            inner = self._choice(ignores_case=ignores_case or group[0] == "(?i:")
            looks_ahead = group[0] in ("(?=", "(?!")
            if self._next() != ")" or (looks_ahead and not isinstance(inner, _Character)):
                self._at = start
                raise self._refusal()
            self._at += 1
            return _Ahead(inner.members, group[0] == "(?=", group[0] == "(?!") if looks_ahead else inner
        if self._next() == "$":
            self._at += 1
            return _Ahead(r"\n", True, True) if self._is_oniguruma else _Ahead(r"[\s\S]", False, True)
        if self._next() == "[":
            self._skip_class()
        elif not self._take(_ESCAPE):
            if self._next() in "\\^(?*+{":
                raise self._refusal()
            self._at += 1
        members = self._pattern[start : self._at]
        if not ignores_case:
            return _Character(members)
        if not re.fullmatch(r"[ -\[\]-~]|\[[A-Za-z]+\]", members) or _FOLDED_PAIRS.match(
            self._pattern, start
        ):
            self._at = start
            raise self._refusal()
        return _Character(f"(?i:{members})")

    def _skip_class(self) -> None:
        depth = 0
        while True:
            if self._pattern.startswith(("[]", "[^]"), self._at) or not self._next():
                raise self._refusal()
            depth += {"[": 1, "]": -1}.get(self._next(), 0)
            self._at += 2 if self._next() == "\\" else 1
            if not depth:
                return

    def _repeated(self, body: Any, ignores_case: bool) -> Any:
        start = self._at
        if not (found := self._take(_QUANTIFIER)):
            return body
        sign, low, comma, high, mode = found.groups()
        if sign:
            least, most = int(sign == "+"), 1 if sign == "?" else None
        else:
            least, most = int(low), (int(high) if high else None) if comma else int(low)
        is_plain = not (_may_be_empty(body) or ignores_case or (most is not None and most < max(least, 1)))
        if is_plain and mode == "+" and not sign and self._is_oniguruma:
            return _Repeat(_Repeat(body, least, most), 1, None) if least else _Repeat(body, 0, None)
        if is_plain and mode == "+" and isinstance(body, _Character):
            # It never gives a character back: it stops at its limit, or before another kind of character.
            stop = _Sequence(
                [_Repeat(body, least, None if most is None else most - 1), _Ahead(body.members, False, True)]
            )
            if most is None:
                return stop
            return _Choice([_Repeat(body, most, most), stop]) if least < most else _Repeat(body, most, most)
        if is_plain and (not mode or (mode == "?" and (sign or comma))):
            return _Repeat(body, least, most, is_lazy=mode == "?")
        self._at = start
        raise self._refusal()


def _may_be_empty(tree: Any) -> bool:
    if isinstance(tree, _Sequence):
        return all(map(_may_be_empty, tree.parts))
    if isinstance(tree, _Choice):
        return any(map(_may_be_empty, tree.options))
    if isinstance(tree, _Repeat):
        return tree.least == 0 or _may_be_empty(tree.body)
    return isinstance(tree, _Ahead)


@dataclass
class _Node:
    """A step of the matcher. Without a test it only leads on, to each of `following` in order."""

    test: _Character | _Ahead | None
    following: list[int]


_MATCH = 0  # The node that a complete match reaches.


class _Matcher:
    def __init__(self, tree: Any) -> None:
        self.nodes = [_Node(None, [])]
        self.first = self._add(tree, _MATCH)

    def _new(self, test: Any, following: list[int]) -> int:
        if len(self.nodes) > _MAX_NODES:
            raise Unsupported("its pattern is too large")
        self.nodes.append(_Node(test, following))
        return len(self.nodes) - 1

    def _add(self, tree: Any, then: int) -> int:
        if isinstance(tree, _Sequence):
            for part in reversed(tree.parts):
                then = self._add(part, then)
            return then
        if isinstance(tree, _Choice):
            return self._new(None, [self._add(option, then) for option in tree.options])
        if not isinstance(tree, _Repeat):
            return self._new(tree, [then])
        order, rest = -1 if tree.is_lazy else 1, then
        if tree.most is None:
            rest = self._new(None, [])
            self.nodes[rest].following = [self._add(tree.body, rest), then][::order]
        for _ in range((tree.most or tree.least) - tree.least):
            rest = self._new(None, [self._add(tree.body, rest), then][::order])
        for _ in range(tree.least):
            rest = self._add(tree.body, rest)
        return rest

    def step(self, threads: tuple[int, ...], inside: set[str] | None) -> tuple[tuple[int, ...], bool]:
        """The threads after a character that is `inside` those classes, or after the end for None.

        Also whether a match ends before that character. Threads of lower priority than it are dropped.
        """
        pending, seen, survivors = list(reversed(threads)), set(), dict[int, None]()
        while pending:
            if (number := pending.pop()) == _MATCH:
                return tuple(survivors), True
            if number in seen:
                continue
            seen.add(number)
            test, following = self.nodes[number].test, self.nodes[number].following
            if isinstance(test, _Character):
                if inside is not None and test.members in inside:
                    survivors[following[0]] = None
            elif test is None or (test.or_end if inside is None else (test.members in inside) == test.wanted):
                pending += reversed(following)
        return tuple(survivors), False


def _character_classes(names: list[str], members: Members) -> tuple[np.ndarray, list[set[str]]]:
    """Number the kinds of character that the pattern can tell apart, and list the classes of each kind."""
    edges = {name: members(name) for name in names}
    starts = np.array(sorted({0}.union(*edges.values())))  # Of the ranges that no class divides.
    kinds = np.zeros(len(starts), np.intp)
    inside: list[set[str]] = [set()]
    for name in names:
        is_member = np.searchsorted(edges[name], starts, "right") % 2
        present, kinds = np.unique(2 * kinds + is_member, return_inverse=True)
        inside = [inside[kind // 2] | ({name} if kind % 2 else set()) for kind in present.tolist()]
    if len(inside) > _MAX_CLASSES:
        raise Unsupported("its pattern is too large")
    return np.repeat(kinds.astype(np.uint8), np.diff(starts, append=CODE_POINTS)), inside


def compile_pattern(
    pattern: str,
    members: Members,
    *,
    is_oniguruma: bool = True,
    keeps_matches: bool = True,
    keeps_gaps: bool = True,
) -> Scan:
    """A stage that divides spans into the pattern's matches and the gaps between them."""
    tree = _Parser(pattern, is_oniguruma=is_oniguruma).parse()
    if _may_be_empty(tree):
        raise Unsupported("its pattern can match an empty text")
    matcher = _Matcher(tree)
    classes, kinds = _character_classes(
        sorted({node.test.members for node in matcher.nodes if node.test}), members
    )
    states: list[Any] = ["start", "gap"]
    numbers: dict[Any, int] = {}

    def number_of(threads: tuple[int, ...]) -> int:
        if threads not in numbers:
            numbers[threads] = len(states)
            states.append(threads)
        if len(states) > _MAX_STATES:
            raise Unsupported("its pattern is too large")
        return numbers[threads]

    def step(state: int, inside: set[str] | None) -> tuple[int, int]:
        """The next state and the action, before a character of this kind or at the end."""
        opened = matcher.step((matcher.first,), inside)[0]
        if state == START_STATE:
            action = 0
        elif state == GAP_STATE:
            action = CUT | ENDS_GAP if opened or inside is None else 0
        else:
            threads, matches = matcher.step(states[state], inside)
            if threads:
                return number_of(threads), ACCEPT if matches else 0
            action = CUT if matches else BACKTRACK
        return number_of(opened) if opened else GAP_STATE, action

    # The list of states grows as their rows are filled.
    rows = [[step(state, inside) for inside in (*kinds, None)] for state, _ in enumerate(states)]
    return Scan.of(classes, np.array(rows, np.int32).transpose(1, 0, 2).copy(), keeps_matches, keeps_gaps)
