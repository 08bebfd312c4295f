"""The processor that the benchmark runs on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.contenders import CORES

# Those that decide the speed of a matrix product, by their flags in /proc/cpuinfo. llama.cpp uses the same names.
_INSTRUCTION_SETS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "amx_int8": "AMX_INT8",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
    "sve": "SVE",
}


def instruction_sets() -> list[str]:
    flags = _field("flags|Features").split()
    return [name for flag, name in _INSTRUCTION_SETS.items() if flag in flags]


def facts() -> dict[str, str]:
    # A virtual machine's name for its processor may leave out the generation.
    model = f" (family {_field('cpu family')}, model {_field('model')})" if _field("cpu family") else ""
    names = instruction_sets()
    no_vnni = "; no VNNI" if "AVX" in names and not any("VNNI" in name for name in names) else ""
    return {
        "Processor": f"{CORES} cores of {_field('model name') or platform.machine()}{model}",
        "Instruction sets": ", ".join(names) + no_vnni,
        "Software": f"Python {platform.python_version()}, ONNX Runtime {version('onnxruntime-gpu')}",
    }


def _field(name: str) -> str:
    found = re.search(rf"^(?:{name})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""
