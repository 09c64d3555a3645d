"""The tokenizing loops. Only `indexed.native` imports these modules, and only to compile them.

Text is valid UTF-8 with `PADDING` readable bytes after it. A stage takes and gives *spans*, each a pair
of int32: where a stretch of the text starts and ends, or (0, ~id) for a token that is already decided.
`made[i]` tells how many spans or ids a stage has given after its first `i` spans.
"""

PADDING = 32
TOO_SMALL = -1  # What a kernel returns if its output does not fit.

# What a scanner does before a character: end a span, which may be a gap between matches; note that a match
# could end here; or go back, since the match that it was following has failed.
CUT, ENDS_GAP, ACCEPT, BACKTRACK = 1, 2, 4, 8
START_STATE, GAP_STATE = 0, 1

# How a string that is searched for is treated.
LEFT_STRIP, RIGHT_STRIP, AS_TEXT, FOR_REFERENCE = 1, 2, 4, 8

# When a stage puts its prefix before a span.
NEVER, ALWAYS, IF_ABSENT, IF_ABSENT_AT_START = range(4)

# The kinds of model, and the places in its settings.
BYTE_BPE, CHARACTER_BPE, UNIGRAM, WORDPIECE = range(4)
KIND, UNKNOWN_ID, FIRST_UNKNOWN_SYMBOL, FUSES_UNKNOWNS, FALLS_BACK_TO_BYTES = range(5)
TAKES_WHOLE_WORDS, TRIE_MASK, PAIR_MASK, ROUNDING, CONTINUATION, LONGEST_WORD = range(5, 11)
SETTINGS = 11
# A Unigram model's scores start with these, and the pieces' own follow.
UNKNOWN_SCORE, LARGEST_SCORE, RESET_THRESHOLD, FIRST_PIECE_SCORE = range(4)
# Sums in float64; in float32; compared in float64 but kept in float32.
DOUBLE, SINGLE, MIXED = range(3)

SYMBOL_BITS, RANK_BITS = 20, 23
PAIR_HASH_BITS = 20  # Of the table that says which characters a piece holds side by side.

USED_SLOTS, USED_OVERFLOW, OVERFLOW_SIZE = range(3)  # The places in a word cache's `usage`.
WORDS_IN_BLOCK = 256  # How many words are looked up in the cache together.
# How many new words BPE works on at once, and the room for each. That is no power of two, or the columns
# of its work would compete for the same lines of the processor's cache.
LANES, LANE_ROOM = 12, 272
