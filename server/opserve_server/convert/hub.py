"""Downloads from Hugging Face. What is already in its cache is used with no network at all."""

import contextlib
import glob
from collections.abc import Callable, Collection
from pathlib import Path

from opserve_server.base.errors import StartupError, describe
from opserve_server.base.locations import HubLocation


def download(location: HubLocation, choose: Callable[[Collection[str]], list[str]], advice: str) -> Path:
    """The local folder of a repository. `choose` gets its file names and gives patterns to download."""
    # Imported here, since it costs time and memory that a local model should not pay.
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository, revision = location.repository, location.revision

    def snapshot(names: Collection[str], *, offline: bool) -> Path:
        patterns = choose(names)
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=patterns, local_files_only=offline)
        )

    with contextlib.suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
        return snapshot([file.path for file in hub.get_cached_repo_tree(repository, revision=revision)], offline=True)
    try:
        return snapshot(hub.list_repo_files(repository, revision=revision), offline=False)
    except StartupError:
        raise
    except Exception as fault:
        raise StartupError(f"cannot download {location} ({describe(fault)[:300]}). {advice}") from None


def refresh(location: HubLocation) -> tuple[str | None, str]:
    """Moves the cached branch or tag to the commit that it names now. Gives the commits before and after."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository, revision = location.repository, location.revision
    old = None
    with contextlib.suppress(errors.LocalEntryNotFoundError):
        old = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
    # The files that were in use, so that the next start needs no network either.
    used = [glob.escape(str(file.relative_to(old))) for file in old.rglob("*") if file.is_file()] if old else []
    try:
        commit = str(hub.model_info(repository, revision=revision).sha)
        # The second call moves the branch, which thus stays as it was if the first one fails.
        for name in (commit, revision):
            hub.snapshot_download(repository, revision=name, allow_patterns=used or ["config.json"])
    except Exception as fault:
        raise StartupError(f"cannot refresh {location} ({describe(fault)[:300]})") from None
    return old.name if old else None, commit
