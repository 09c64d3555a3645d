"""The loops that find texts in a unit's bytes. Only `indexed.native` imports them, to compile them.

Their input ends in a newline, at which every scan stops. They take only what is plainly right, and give
up on the whole unit otherwise, so the parsers in Python alone decide what is wrong and how to say so.
"""

UNUSUAL = -1  # What a kernel returns when it gives up.
TOO_MANY = -2  # What it returns when there are more texts than it has room for.
BLOCK = 32  # Bytes are copied this many at a time, so the output needs that much to spare.
