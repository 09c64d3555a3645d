"""Refusing an index that cannot be built, before any time is spent on it."""

import os
import resource

from indexed.errors import OptionError


def memory_limit() -> int:
    """The machine's memory in bytes, or `ulimit -v` if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return physical if allowed == resource.RLIM_INFINITY else min(physical, allowed)


def check_index_fits(samples: int, size: int) -> None:
    """`size` is the fewest bytes that the index of so many samples takes."""
    if size > (limit := memory_limit()):
        raise OptionError(
            f"the index of {samples:,} samples does not fit in memory: it takes at least "
            f"{size / 1e9:,.1f} GB, and the limit here is {limit / 1e9:,.1f} GB. Ask for fewer samples"
        )
