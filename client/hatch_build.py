"""Puts opserve_protos, which lies outside this folder, into the client's wheel."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeProtos(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # In an editable install, a copy would hide the source.
        if version != "editable":
            build_data["force_include"]["../protos/opserve_protos"] = "opserve_protos"
