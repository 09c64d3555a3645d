"""The executor that the user asked for."""

from indexed.errors import OptionError
from indexed.executors.base import Executor
from indexed.executors.local import LocalExecutor
from indexed.executors.ray_executor import RayExecutor
from indexed.executors.threads import ThreadExecutor


def choose_executor(
    name: str = "local", *, workers: int | None = None, ray_address: str | None = None, threads: bool = False
) -> Executor:
    """With `threads`, local workers are threads."""
    if name == "ray":
        return RayExecutor(workers, address=ray_address)
    if name != "local":
        raise OptionError(f"`executor` must be local or ray, not {name!r}")
    if ray_address is not None:
        raise OptionError(f"`ray_address={ray_address!r}` needs `executor='ray'`")
    return ThreadExecutor(workers) if threads else LocalExecutor(workers)
