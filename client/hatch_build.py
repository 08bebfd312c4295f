"""Puts opserve_protos, which lies outside this folder, into the client's wheel."""

import importlib.metadata
import sys
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeProtos(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        _check_no_other_owner()
        # In an editable install, a copy would hide the source.
        if version != "editable":
            build_data["force_include"]["../protos/opserve_protos"] = "opserve_protos"


def _check_no_other_owner() -> None:
    """pip installs the client first, and then removes the files of the opserve that it replaces."""
    for installed in importlib.metadata.distributions(name="opserve", path=[sysconfig.get_path("purelib")]):
        if any(file.parts[0] == "opserve_client" for file in installed.files or ()):
            sys.exit(
                f"The opserve in {sys.prefix} holds its own copy of the client, and replacing it would delete the "
                "new one. Run `pip uninstall opserve`, and then this command again."
            )
