"""Imports the modules beside a configuration as files of the model, so that an edit reloads it."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

from opserve_server.base.errors import StartupError
from opserve_server.runtime.files import Files


@contextlib.contextmanager
def importing_watched_copies(base_dir: Path, files: Files) -> Iterator[None]:
    """A restarted worker thus runs the code that first loaded. A module's `__file__` is still the original."""
    missing: list[str] = []

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType | None:
            # Never from a .pyc file, which looks fresh after an edit that keeps the file's size and second.
            with contextlib.suppress(StartupError):
                return self.source_to_code(files.file(self.path).read_bytes(), self.path)
            return super().get_code(fullname)

    class Finder:
        def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
            if not (spec := PathFinder.find_spec(name, path)):
                missing.append(name)
            elif type(spec.loader) is SourceFileLoader and _is_users(Path(spec.loader.path), base_dir):
                spec.loader = Loader(name, spec.loader.path)
            return spec

    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := Finder())
    try:
        yield
    except StartupError:
        # The fix may be to write a module that was not there.
        for name in missing[-1:]:
            for ending in (".py", "/__init__.py"):
                with contextlib.suppress(StartupError):
                    files.file(str(base_dir / (name.replace(".", "/") + ending)))
        raise
    finally:
        sys.meta_path.remove(finder)


def _is_users(file: Path, base_dir: Path) -> bool:
    """The folder may also hold a virtual environment, or Python itself."""
    installed = {"site-packages", "dist-packages"} & set(file.parts) or file.is_relative_to(Path(os.__file__).parent)
    return file.is_relative_to(base_dir) and not installed
