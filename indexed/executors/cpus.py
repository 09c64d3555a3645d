"""How many workers this process can really keep busy."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from indexed.errors import OptionError

log = logging.getLogger(__name__)


def _quotas(groups: Path, membership: Path) -> Iterator[float]:
    """The CPU limits of the container or job: cgroup 1's, then cgroup 2's at each level."""
    # A missing file or the word "max" means no limit.
    with suppress(OSError, ValueError):
        quota, period = (int((groups / f"cpu/cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
        if quota > 0:
            yield quota / period
    with suppress(OSError):
        own = Path(membership.read_text().rpartition("0::/")[2].strip())
        for level in (own, *own.parents):
            with suppress(OSError, ValueError):
                quota, period = map(int, (groups / level / "cpu.max").read_text().split())
                yield quota / period


def usable_cpus(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas(groups, membership))])


def worker_count(asked: int | None) -> int:
    usable = usable_cpus()
    if asked is None:
        return usable
    if asked < 1:
        raise OptionError(f"`workers` must be at least 1, not {asked}")
    if asked > usable:
        log.info("Using %d workers, not %d: this process can use only that many CPUs.", usable, asked)
    return min(asked, usable)
