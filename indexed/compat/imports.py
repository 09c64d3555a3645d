"""Makes Megatron's data modules resolve to ours."""

import importlib
import multiprocessing
import multiprocessing.spawn
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from indexed.errors import IndexedError

_LEGACY = (
    *("bert_dataset", "blendable_dataset", "data_samplers", "dataset_utils", "gpt_dataset"),
    *("helpers", "indexed_dataset", "t5_dataset"),
)
_CORE = (
    *(
        "bert_dataset",
        "blended_dataset",
        "blended_megatron_dataset_builder",
        "blended_megatron_dataset_config",
    ),
    *("gpt_dataset", "helpers", "helpers_cpp", "indexed_dataset", "masked_dataset", "megatron_dataset"),
    *("t5_dataset", "utils"),
)
REPLACED = {f"megatron.data.{name}": f"indexed.compat.legacy.{name}" for name in _LEGACY}
REPLACED |= {f"megatron.core.datasets.{name}": f"indexed.compat.core.{name}" for name in _CORE}
_PACKAGES = ("megatron", "megatron.data", "megatron.core", "megatron.core.datasets")


class _Replacements(MetaPathFinder, Loader):
    """Asked first. Both names lead to one module, so that its classes are the same under each."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in REPLACED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(REPLACED[module.__name__])


class _MissingPackages(MetaPathFinder, Loader):
    """Asked last: stands in for the packages above our modules where no Megatron provides them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _PACKAGES else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "megatron.data":  # As that package itself does.
            importlib.import_module("megatron.data.indexed_dataset")


class _InstallOnArrival:
    """Unpickling this installs us, in a spawned process that has not imported the user's script yet."""

    def __reduce__(self) -> tuple:
        path = list(map(str, sys.path))
        return exec, (
            f"import sys; sys.path[:] = {path!r}; import indexed.compat; indexed.compat.install()",
            {},
        )


def _follow_into_new_processes() -> None:
    prepare = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**prepare(name), "indexed": _InstallOnArrival()}

    multiprocessing.spawn.get_preparation_data = get_preparation_data
    # By default a fork server imports the user's script, and with it the real modules, before us.
    multiprocessing.set_forkserver_preload([])


def install() -> None:
    """Serve `megatron.data.*` and `megatron.core.datasets.*` from this package, with or without a Megatron.

    Call it before anything imports those modules. Modules that we don't provide still come from Megatron.
    """
    if any(isinstance(finder, _Replacements) for finder in sys.meta_path):
        return
    if early := [name for name in REPLACED if name in sys.modules]:
        raise IndexedError(
            f"{early[0]} was imported before indexed.compat.install(). Call install() before any import "
            "from Megatron, or start the script with `python -m indexed.compat SCRIPT`"
        )
    sys.meta_path.insert(0, _Replacements())
    sys.meta_path.append(_MissingPackages())
    _follow_into_new_processes()
