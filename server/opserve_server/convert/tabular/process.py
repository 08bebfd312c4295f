"""The process that loads a tabular model, and so runs a pickle's code. It writes the export and the model's answers."""

import importlib.util
import json
import sys
import warnings
from pathlib import Path
from typing import Any

from opserve_server.base.errors import StartupError, describe
from opserve_server.convert.offline import leave_the_network
from opserve_server.convert.tabular.files import library_of

_EXTRA = ("pandas", "sklearn", "skl2onnx")


def main(job: dict[str, Any]) -> None:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise StartupError(
            "a tabular model needs opserve's tabular extra; in its folder, run: pip install '.[tabular]'"
        )
    leave_the_network()
    # Imported here, since NumPy starts threads.
    from opserve_server.convert.tabular.export import export, read_sample

    sample = read_sample(Path(job["sample"])) if job["sample"] else None
    export(_load(Path(job["file"])), sample, Path(job["out"]), Path(job["answers"]))


def _load(file: Path) -> Any:
    import joblib
    from sklearn.exceptions import InconsistentVersionWarning

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", InconsistentVersionWarning)
    try:
        library = library_of(file)
        if library == "xgboost":
            # As bytes, since XGBoost would otherwise go by the file's name.
            return importlib.import_module(library).Booster(model_file=bytearray(file.read_bytes()))
        if library == "lightgbm":
            return importlib.import_module(library).Booster(model_str=file.read_text("utf-8"))
        return joblib.load(file)
    except InconsistentVersionWarning as mismatch:
        raise StartupError(
            f"scikit-learn {mismatch.original_sklearn_version} saved it, and {mismatch.current_sklearn_version} may "
            f"read it wrongly; run: pip install scikit-learn=={mismatch.original_sklearn_version}"
        ) from None
    except ModuleNotFoundError as fault:
        raise StartupError(f"it needs the module {fault.name}; install the version that it was trained with") from None
    except Exception as fault:
        raise StartupError(f"cannot load it: {describe(fault)}") from None


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except Exception as failure:
        sys.exit(str(failure) if isinstance(failure, StartupError) else describe(failure))
