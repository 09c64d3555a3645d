"""The codes that the masked-LM kernels read and write. numba's cache does not notice a change here."""

# What a token id is to the masking.
WORD_START, CONTINUATION, SEPARATOR = 0, 1, 2
# What became of a position. A separator that a span reaches across is BRIDGED, and left as it is.
UNTOUCHED, SPAN_START, SPAN_REST, BRIDGED, PERMUTED = 0, 1, 2, 3, 4
