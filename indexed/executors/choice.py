"""The executor that the user asked for."""

from indexed.errors import OptionError
from indexed.executors.base import Executor
from indexed.executors.local import LocalExecutor


def choose_executor(
    name: str = "local", *, workers: int | None = None, ray_address: str | None = None
) -> Executor:
    if name != "local" or ray_address is not None:
        raise OptionError(f"--executor must be local, not {name!r}")
    return LocalExecutor(workers)
