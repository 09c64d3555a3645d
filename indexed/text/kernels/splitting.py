"""Kernels that divide spans: at added tokens, by a pattern, and where no piece could cross."""

from numba import int64, uint32

from indexed.text.kernels import (
    ACCEPT,
    AS_TEXT,
    BACKTRACK,
    CUT,
    ENDS_GAP,
    FOR_REFERENCE,
    GAP_STATE,
    LEFT_STRIP,
    RIGHT_STRIP,
    START_STATE,
)
from indexed.text.kernels.primitives import (
    Bytes,
    Int32s,
    Int64s,
    advanced,
    byte_pair,
    character_at,
    character_pair_slot,
    find_byte,
    inlined,
    load64,
    lowest_bit,
    previous_character,
    put_span,
    store64,
    trie_step,
)


@inlined
def _is_white_space(code: int) -> bool:
    """Unicode's White_Space property, which has not changed since version 6.3."""
    if code < 0x1680:
        return 9 <= code <= 13 or code == 32 or code == 0x85 or code == 0xA0
    return 0x2000 <= code <= 0x200A or code in (0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)


@inlined
def _after_white_space(text: Bytes, at: int, stop: int) -> int:
    while at < stop:
        code, size = character_at(text, at)
        if not _is_white_space(code):
            break
        at += size
    return at


@inlined
def _before_white_space(text: Bytes, start: int, at: int) -> int:
    while at > start:
        before = previous_character(text, at)
        if not _is_white_space(character_at(text, before)[0]):
            break
        at = before
    return at


def strip(text: Bytes, spans: Int32s, count: int, out: Int32s, made: Int64s, left: int, right: int) -> int:
    done = 0
    for number in range(count):
        start, stop = int64(spans[2 * number]), int64(spans[2 * number + 1])
        if left:
            start = _after_white_space(text, start, stop)
        if right:
            stop = _before_white_space(text, start, stop)
        if start != stop:
            done = put_span(out, done, start, stop)
        made[number + 1] = done
    return done


def split_at_tokens(
    text: Bytes,
    spans: Int32s,
    count: int,
    out: Int32s,
    made: Int64s,
    for_reference: Bytes,
    openings: Bytes,
    first_byte: int,
    trie: Int64s,
    mask: int,
    tokens: Int64s,
) -> int:
    """`tokens` has rows of id, flags and priority. Of those that start at one place, the lowest wins.

    `openings` marks the pairs of bytes with which a token can start. `first_byte` is the byte with which
    all start, or -1. `for_reference` marks each span in which a token with that flag is found.
    """
    done = 0
    for number in range(count):
        plain, stop = int64(spans[2 * number]), int64(spans[2 * number + 1])
        at = plain
        while at < stop:
            if first_byte >= 0:
                at = find_byte(text, at, stop, first_byte)
            else:
                while at < stop and not openings[byte_pair(text, at)]:
                    at += 1
            best, end, node = -1, at, 0
            if at < stop and openings[byte_pair(text, at)]:
                for ahead in range(at, stop):
                    node, row = trie_step(trie, mask, node, text[ahead])
                    if node == 0:
                        break
                    if row >= 0 and (best < 0 or tokens[3 * row + 2] < tokens[3 * best + 2]):
                        best, end = row, ahead + 1
            if best < 0:
                at += 1
                continue
            flags = tokens[3 * best + 1]
            if flags & FOR_REFERENCE:
                for_reference[number] = 1
            elif not flags & AS_TEXT:
                before = _before_white_space(text, plain, at) if flags & LEFT_STRIP else at
                if plain < before:
                    done = put_span(out, done, plain, before)
                done = put_span(out, done, 0, ~tokens[3 * best])
                plain = _after_white_space(text, end, stop) if flags & RIGHT_STRIP else end
            at = end
        if plain != stop:
            done = put_span(out, done, plain, stop)
        made[number + 1] = done
    return done


@inlined
def _last_match(text: Bytes, at: int, stop: int, classes: Bytes, steps: Int32s, states: int) -> int:
    """Where the match that starts at `at` could last have ended, or `at` if there is none."""
    accepted, state = at, START_STATE
    while at < stop:
        code, size = character_at(text, at)
        step = int64(classes[code]) * states + state
        accepted = at if steps[2 * step + 1] & ACCEPT else accepted
        state, at = int64(steps[2 * step]), at + size
    return accepted


def scan(
    text: Bytes,
    spans: Int32s,
    count: int,
    out: Int32s,
    made: Int64s,
    actions: Bytes,
    classes: Bytes,
    steps: Int32s,
    columns: Int32s,
    double_steps: Int32s,
    states: int,
    end_class: int,
    keeps_matches: int,
    keeps_gaps: int,
) -> int:
    """Run a pattern's automaton. `steps` has the next state and the action, for each class and state.

    Each step waits for the last, so `double_steps` takes two ASCII characters at once. It has their cuts as
    two bits, or -1 if they need single steps. `columns` gives each byte's share of its place in that table.

    A word ends every few bytes, too irregularly to predict, so the inner loop has no branch for that. It
    notes the cuts of 64 bytes as bits. Each is then written as the end of one span and the start of the next.
    """
    done, firsts, seconds = 0, columns, advanced(columns, 4 * 256)
    for number in range(count):
        at, stop = int64(spans[2 * number]), int64(spans[2 * number + 1])
        first, state = done, START_STATE
        out[2 * done] = at
        if stop < 0:
            made[number + 1] = done = put_span(out, done, at, stop)
            continue
        while True:
            action = 0
            while at < stop and not action & BACKTRACK:
                base, limit, cuts, gaps = at, min(stop, at + 64), 0, 0
                while at < limit:
                    while at + 1 < limit:
                        column = advanced(
                            double_steps, int64(firsts[text[at]]) + int64(seconds[text[at + 1]])
                        )
                        both = int64(column[2 * state + 1])
                        if both < 0:
                            break
                        cuts |= both << (at - base)
                        state = int64(uint32(column[2 * state]))
                        at += 2
                    if at == limit:
                        break
                    code, size = character_at(text, at)
                    column = advanced(steps, 8 * int64(classes[code]) * states)
                    action = int64(column[2 * state + 1])
                    if action & ~ACCEPT > CUT:
                        if action & BACKTRACK:
                            break
                        gaps |= 1 << (at - base)
                    cuts |= (action & CUT) << (at - base)
                    state = int64(uint32(column[2 * state]))
                    at += size
                while cuts:
                    offset = lowest_bit(cuts)
                    store64(out, 8 * done + 4, (base + offset) * 0x1_0000_0001)
                    actions[done] = (gaps >> offset & 1) * ENDS_GAP
                    done, cuts = done + 1, cuts ^ 1 << offset
            if at == stop:
                action = int64(steps[2 * (end_class * states + state) + 1])
                if not action & BACKTRACK:
                    out[2 * done + 1], actions[done] = stop, action
                    done += action & CUT
                    break
            start = int64(out[2 * done])
            at = _last_match(text, start, at, classes, steps, states)
            if at > start:
                out[2 * done + 1], out[2 * done + 2], actions[done] = at, at, CUT
                done, state = done + 1, START_STATE
            else:
                # No match starts here after all, so the character joins the gap before it.
                at, state = start + character_at(text, start)[1], GAP_STATE
                if done > first and actions[done - 1] & ENDS_GAP:
                    done -= 1
        if not (keeps_matches and keeps_gaps):
            found, done = done, first
            for span in range(first, found):
                store64(out, 8 * done, load64(out, 8 * span))
                done += keeps_gaps if actions[span] & ENDS_GAP else keeps_matches
        made[number + 1] = done
    return done


def cut_between_pieces(
    text: Bytes, spans: Int32s, count: int, out: Int32s, made: Int64s, joined: Bytes, unknown: Bytes
) -> int:
    """Cut between any two characters that no piece holds side by side, unless both are `unknown`."""
    done = 0
    for number in range(count):
        start, stop = int64(spans[2 * number]), int64(spans[2 * number + 1])
        out[2 * done] = start
        if stop >= 0:
            previous, size = character_at(text, start)
            at = start + size
            while at < stop:
                code, size = character_at(text, at)
                if previous | code < 128:
                    is_joined = int64(joined[previous << 7 | code])
                else:
                    is_joined = int64(joined[character_pair_slot(previous, code)])
                    is_joined |= int64(unknown[previous]) & int64(unknown[code])
                out[2 * done + 1] = out[2 * done + 2] = at
                done += 1 - is_joined
                previous = code
                at += size
        out[2 * done + 1] = stop
        done += 1
        made[number + 1] = done
    return done
