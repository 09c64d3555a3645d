"""Joins a Ray cluster, or starts one."""

import logging
import os
import socket
import subprocess
import sys
from urllib.parse import urlsplit

from indexed.errors import OptionError
from indexed.executors.cpus import worker_count

CONNECT_SECONDS = 60.0

_TRIAL = "import ray, sys; ray.init(sys.argv[1], logging_level='ERROR')"


def _try_address(address: str, named: str) -> None:
    """Ray retries a wrong address for many minutes. A trial in another process can be cut short."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if address != "auto":
            if not parts.hostname or parts.port is None:
                raise ValueError("it needs a host and a port")
            socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
        command = [sys.executable, "-c", _TRIAL, address]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=CONNECT_SECONDS)
        return
    except subprocess.TimeoutExpired:
        cause = f"Ray did not answer within {CONNECT_SECONDS:g} s"
    except subprocess.CalledProcessError as error:
        cause = " ".join(error.stderr.strip().splitlines()[-3:])
    except (OSError, ValueError) as error:
        cause = str(error)
    raise OptionError(
        f"cannot join a Ray cluster at {named} ({cause}). "
        "Give the HOST:PORT that `ray start --head` printed, and run this on one of the cluster's nodes"
    )


def connect(address: str | None, workers: int | None) -> bool:
    """True if this made the connection, which is then the caller's to end."""
    import ray

    if ray.is_initialized():
        return False
    # Ray would print its workers' lines to stdout, where a script may be reading ours.
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    named = f"`ray_address={address!r}`"
    if address is None:  # `ray job submit` names its cluster this way.
        address = os.environ.get("RAY_ADDRESS") or "local"
        named = f"RAY_ADDRESS={address}"
    if address == "local":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init("local", num_cpus=worker_count(workers), include_dashboard=False, **quiet)
    else:
        _try_address(address, named)
        ray.init(address, **quiet)
    return True
