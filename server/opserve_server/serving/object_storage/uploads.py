"""Decides, from names and checksums alone, which objects belong together and whether their upload is whole."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import TypeAlias

from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import STEP_GRAPH
from opserve_server.serving.object_storage.store import StoredObject

CHECKSUMS = "SHA256SUMS"
_VERSION = re.compile(r"0*[0-9]{1,18}")
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 1024

# Objects by their paths below the place that was listed.
Objects: TypeAlias = dict[str, StoredObject]


def by_path(objects: Iterable[StoredObject], base: str) -> Objects:
    """Those under the URL `base` that can be files in a folder, and so cannot lead out of it."""
    named = {each.url[len(base) + 1 :]: each for each in objects if each.url.startswith(f"{base}/")}
    named = {path: each for path, each in named.items() if is_plain_path(path)}
    # Some tools mark a folder with an empty object of the same name.
    folders = {str(folder) for path in named for folder in PurePosixPath(path).parents}
    return {path: each for path, each in named.items() if path not in folders}


def is_plain_path(path: str) -> bool:
    parts = path.split("/")
    if not path.isprintable() or {"", ".", ".."} & set(parts):
        return False
    return len(path.encode()) <= _MAX_PATH_BYTES and all(len(part.encode()) <= _MAX_NAME_BYTES for part in parts)


def groups_of(path: str, *, in_repository: bool) -> list[str]:
    """The folder of the model that has this file or folder, then that of its version if it has one.

    Each ends in a slash or is empty. The files of one such folder are uploaded together.
    """
    parts, depth = [part for part in path.split("/") if part], int(in_repository)
    if len(parts) < depth:
        return []
    model = "".join(f"{part}/" for part in parts[:depth])
    return [model, *(f"{model}{part}/" for part in parts[depth : depth + 1] if _VERSION.fullmatch(part))]


def grouped(objects: Objects, *, in_repository: bool) -> dict[str, Objects]:
    groups: dict[str, Objects] = {}
    for path, stored in objects.items():
        folders = groups_of(path.rpartition("/")[0], in_repository=in_repository)
        if folders and not (path.startswith(".") or path.removeprefix(folders[0]).startswith(".")):
            groups.setdefault(folders[-1], {})[path] = stored
    return groups


def goes_with(file: str, path: str, side_files: Collection[str]) -> bool:
    """Whether a model or tokenizer that is named by one `file` may read `path`."""
    given, other = PurePosixPath(file), PurePosixPath(path)
    stems = [given.stem, *(("encoder_model", "decoder_model") if given.name == STEP_GRAPH else ())]
    is_own = other.parent == given.parent and other.name.startswith(tuple(f"{stem}." for stem in stems))
    is_side = any(fnmatchcase(path.removeprefix(f"{given.parent}/"), pattern) for pattern in side_files)
    return path in (file, CHECKSUMS) or is_side or (is_own and other.suffix != ".safetensors")


def check_overwrite(folder: str, before: Objects, now: Objects) -> None:
    """Raises StartupError if `now` has some files of the upload `before`, and lacks others."""
    old = sorted(path for path, stored in before.items() if now.get(path) == stored)
    if old and len(old) < len(before):
        names = listed([PurePosixPath(path).name for path in old])
        raise StartupError(
            f"{folder} is partly overwritten: it still has the earlier {names}. "
            f"Upload every file again, add a {CHECKSUMS} file, or upload a new version"
        )


def check_sums(folder: str, text: bytes, digests: Mapping[str, str], is_wanted: Callable[[str], bool]) -> None:
    """Raises StartupError unless `text`, as sha256sum writes it, lists just the files with these `digests`."""
    promised = {}
    for number, line in enumerate(text.decode("utf-8-sig", "replace").splitlines(), 1):
        if entry := re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?(?:\./)?(.+)", line.strip()):
            promised[entry[2]] = entry[1].lower()
        elif line.strip() and not line.startswith("#"):
            raise StartupError(f"line {number} of {folder}/{CHECKSUMS} is not a SHA-256 and a name, as from sha256sum")
    names = sorted(name for name in {*promised, *digests} - {CHECKSUMS} if is_wanted(name) and name[0] != ".")
    faults = {
        "lacks": [name for name in names if name not in digests],
        "has the unlisted": [name for name in names if name not in promised],
        "has other contents in": [name for name in names if promised.get(name) != digests.get(name)],
    }
    for fault, found in faults.items():
        if found:
            raise StartupError(f"{folder} does not match its {CHECKSUMS}: it {fault} {listed(found)}")
