"""Reads a YAML configuration file into plain data."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Keys stay as typed, since 350, 010 and `no` can be names. PyYAML would let a key repeat."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{shown(key.value)} is given twice", key.start_mark)
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)

    def _construct_int(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 reads the range 1:4 as 64, in base 60."""
        return str(node.value) if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader._construct_int)
# YAML 1.1 reads 1e-5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except OSError as fault:
        raise StartupError(f"cannot be read: {fault.strerror}") from None
    except yaml.MarkedYAMLError as fault:
        raise StartupError(_syntax_fault(fault)) from None
    except yaml.reader.ReaderError as fault:
        raise StartupError(f"is not UTF-8 text (at byte {fault.position}: {fault.reason})") from None
    except (ValueError, RecursionError) as fault:
        raise StartupError(f"is not valid YAML: {fault}") from None


def _syntax_fault(fault: yaml.MarkedYAMLError) -> str:
    if not (mark := fault.problem_mark):
        return str(fault.problem)
    hint = "; YAML is indented with spaces" if "'\\t'" in str(fault.problem) else ""
    if fault.context == "while scanning an alias":
        hint = "; put a value that starts with * in quotes"
    # Text pasted from a web page has these, and they look like spaces.
    for number, line in enumerate((mark.buffer or "").split("\n")[: mark.line + 1], 1):
        if "\N{NO-BREAK SPACE}" in line:
            hint = f"; line {number} has a no-break space"
    return f"line {mark.line + 1}: {fault.problem}{hint}"
