"""Makes each released module importable, as a view of the modules that have its names now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stages.core.compat import names


class _View(ModuleType):
    """Imports a name's present module only when that name is used."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [one for one in dir(self) if not one.startswith("_")]
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(*self._home(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(*self._home(name), value)

    def __delattr__(self, name: str) -> None:
        delattr(*self._home(name))

    def __dir__(self) -> list[str]:
        _, exceptions = names.MODULES[self.__name__.removeprefix(names.PACKAGE)]
        return sorted({*dir(self._home("")[0]), *exceptions})

    def _home(self, name: str) -> tuple[ModuleType, str]:
        module, present = names.locate(self.__name__, name)
        home = import_module(module)
        _add_released_methods()
        return home, present


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if names.is_released(name) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _View(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A view has no code to run."""


def install() -> None:
    """Adds the finder after Python's own, so that a real file of a released name wins."""
    sys.meta_path.append(_Finder())


def _add_released_methods() -> None:
    for place, methods in names.METHODS.items():
        module, _, name = place.partition(":")
        if kind := getattr(sys.modules.get(names.PACKAGE + module), name, None):
            for released, present in methods.items():
                setattr(kind, released, getattr(kind, present))
