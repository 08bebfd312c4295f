"""Gives each model.py its own modules, though several share a process and each may have a `utils.py`.

One model's modules and path entries are in `sys.modules` and `sys.path` at a time. An import statement in a model's
code brings that model's in first, so an import inside `execute` finds the right file too.
"""

import builtins
import importlib
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar

_lock = threading.RLock()


class Modules:
    """The modules under one model's `folder`. `read` gives the source of each, and `given` are made for it."""

    active: ClassVar["Modules | None"] = None
    # The name of every module that some model has for itself.
    _private: ClassVar[set[str]] = set()

    def __init__(
        self, folder: Path, path: Sequence[Path], given: Mapping[str, ModuleType], read: Callable[[str], bytes]
    ) -> None:
        self.folder, self.read = folder, read
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._modules, self._names = dict(given), set(given)
        # Its entries of `sys.path`, each with its place there.
        self._path = [(sys.maxsize, str(entry)) for entry in path]
        self._private.update(given)
        if _finder_for not in sys.path_hooks:
            sys.path_hooks.insert(0, _finder_for)

    def load(self, name: str) -> ModuleType:
        """Its modules stay in place afterwards, so `initialize` can unpickle their classes."""
        with _lock:
            self._activate()
            return importlib.import_module(name)

    def own(self, name: str) -> None:
        self._names.add(name)
        self._private.add(name)

    def holds(self, entry: object) -> bool:
        """An environment in the folder is for every model of the worker."""
        path = Path(str(entry)).absolute()
        return path.is_relative_to(self.folder) and "site-packages" not in path.relative_to(self.folder).parts

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if not level and top in sys.modules and top not in self._private:
            return __import__(name, globals, locals, fromlist)
        with _lock:
            self._activate()
            return __import__(name, globals, locals, fromlist, level)

    def _activate(self) -> None:
        if (other := Modules.active) is self:
            return
        if other:
            files = {name: getattr(sys.modules[name], "__file__", None) for name in other._names if name in sys.modules}
            # A folder of data may have the name of an installed package, which is then what was imported.
            other._modules = {
                name: sys.modules.pop(name) for name, file in files.items() if not file or other.holds(file)
            }
            other._path = [(place, entry) for place, entry in enumerate(sys.path) if other.holds(entry)]
            sys.path[:] = [entry for entry in sys.path if not other.holds(entry)]
        sys.modules.update(self._modules)
        for place, entry in self._path:
            sys.path.insert(place, entry)
        Modules.active = self


def _finder_for(entry: str) -> FileFinder:
    if not (Modules.active and Modules.active.holds(entry) and Path(entry).is_dir()):
        raise ImportError("not a model's folder")
    return _Finder(entry, (ExtensionFileLoader, EXTENSION_SUFFIXES), (_Loader, [".py"]))


class _Finder(FileFinder):
    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        if spec and Modules.active:
            Modules.active.own(fullname)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        assert Modules.active
        self._read, vars(module)["__builtins__"] = Modules.active.read, Modules.active.builtins
        super().exec_module(module)

    def get_code(self, fullname: str) -> CodeType:
        # Never from a .pyc file, which looks fresh after an edit that keeps the file's size and second.
        return self.source_to_code(self._read(self.path), self.path)
