"""Downloads from Hugging Face. What is already in its cache is used with no network at all."""

import contextlib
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
        raise StartupError(f"cannot download hf:{repository} ({describe(fault)[:300]}). {advice}") from None
