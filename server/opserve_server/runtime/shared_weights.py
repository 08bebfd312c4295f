"""Opens one model twice, for a lone run on all cores and for runs side by side, over one copy of its weights.

A session's thread pool is fixed. Under load a pool only gets in the way, since every core already has a run.
"""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime as ort

_log = logging.getLogger(__name__)
# A smaller model is simply loaded twice.
_SHARED_FROM_BYTES = 4 * 2**20
_SAVE_PACKED = {
    "session.optimized_model_external_initializers_file_name": "weights.bin",
    "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
    "session.save_external_prepacked_constant_initializers": "1",
}


def open_wide_and_narrow(
    file: Path,
    size_bytes: int,
    threads: int,
    scratch: Path | None,
    options: Callable[[int], Any],
    open_session: Callable[[Path, Any], Any],
) -> tuple[Any, Any]:
    """`options` makes session options for a number of threads."""
    if size_bytes < _SHARED_FROM_BYTES:
        return open_session(file, options(threads)), open_session(file, options(1))
    # The runtime maps weights that it saved ready packed, so both sessions read the same pages, even once unlinked.
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            packed, saving = Path(folder, "model.onnx"), options(threads)
            saving.optimized_model_filepath = str(packed)
            for key, value in _SAVE_PACKED.items():
                saving.add_session_config_entry(key, value)
            wide, narrow = options(threads), options(1)
            wide.graph_optimization_level = narrow.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            open_session(file, saving)
            return open_session(packed, wide), open_session(packed, narrow)
    except Exception as fault:
        session = open_session(file, options(threads))
        _log.warning("runs will share one thread pool, since the packed model cannot be saved: %s", fault)
        return session, session
