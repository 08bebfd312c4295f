"""The `opserve convert` command."""

import re
import shlex
import signal
from pathlib import Path

import click
import uvloop

from opserve_common.logs import start_logging
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.locations import anchored
from opserve_server.cli.compare_export import compare
from opserve_server.compat.paddle.format import converter as paddle
from opserve_server.convert import hugging_face, progress
from opserve_server.convert.staging import staged
from opserve_server.convert.tabular import files as tabular

# As a share of an output's largest value. XGBoost adds at float32.
_MAX_TABULAR_ERROR = 1e-5


@click.command()
@click.argument("source")
@click.argument("out", type=Path)
@click.option("--quantize", type=click.Choice(["int4", "int8"]), help="For a model that generates: its weights' type.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16"]),
    default="fp32",
    help="For a decoder: fp16 is for a GPU, where it takes half the memory.",
)
@click.option("--trust-pickle", is_flag=True, help="Load SOURCE, a .joblib or .pkl file, which runs the code in it.")
@click.option("--sample", type=Path, metavar="FILE", help="For a tabular model: a CSV file of rows to compare it on.")
def convert(
    source: str, out: Path, quantize: str | None, precision: str, trust_pickle: bool, sample: Path | None
) -> None:
    """Convert the model at SOURCE to ONNX, into the new folder OUT, which then needs no converter to serve.

    SOURCE is hf:OWNER/REPO or a folder that transformers saved. The first such conversion installs the exporters
    into an environment of their own. Or it is a Paddle Serving folder or a Paddle export, and needs the "paddle" extra.
    Or it is the file of a scikit-learn, XGBoost or LightGBM model, and needs the "tabular" extra.

    \b
    Examples:
      opserve convert hf:google-t5/t5-small t5-small
      opserve convert hf:HuggingFaceTB/SmolLM2-135M-Instruct smollm2 --quantize int8
      opserve convert hf:HuggingFaceTB/SmolLM2-135M-Instruct smollm2-gpu --precision fp16
      opserve convert churn.joblib churn --trust-pickle --sample customers.csv
      opserve convert uci_housing_model uci_housing_onnx
    """
    # Cleans up, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    location, folder = anchored(source, Path.cwd()), out.expanduser().absolute()
    with explaining(f"cannot convert {source} into {folder}: ", catch=OSError):
        library = tabular.library_of(Path(location))
        if (trust_pickle or sample) and not library and (hugging_face.is_model(location) or Path(location).exists()):
            raise StartupError(
                f"{'--sample' if sample else '--trust-pickle'} is for a tabular model, and {location} is not a .joblib "
                "or .pkl file, or a file that XGBoost or LightGBM saved"
            )
        if hugging_face.is_model(location):
            _from_hugging_face(location, folder, quantize, precision)
        elif not Path(location).exists():
            meant = re.fullmatch(r"(?:https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)/?", source)
            hint = f"; for a Hugging Face repository, write hf:{meant[1]}" if meant else ""
            raise StartupError(f"there is no model at {location}{hint}")
        elif quantize or precision != "fp32":
            flag = "--quantize" if quantize else "--precision"
            raise StartupError(f"{flag} is for Hugging Face models that generate, and {location} is not one")
        elif library == "pickle" and not trust_pickle:
            raise StartupError(f"{location} was not read: {tabular.convert_advice(Path(location))}")
        elif library:
            _from_table_library(Path(location), folder, sample)
        else:
            paddle.save_converted(Path(location), folder)
    click.echo(f"Converted. Serve it with: opserve serve --model {shlex.quote(str(out))}")


def _from_hugging_face(source: str, out: Path, quantize: str | None, precision: str) -> None:
    start_logging("server", "text", "warning")
    with explaining(f"cannot convert {source}: "):
        plan = hugging_face.read_plan(source, quantize, precision)
        with staged(out) as folder:
            answers = hugging_face.export(source, plan, quantize, precision, folder)
            with progress.stage("Serving the export, to compare it with the original"):
                verdict = uvloop.run(
                    compare(
                        folder, answers, generates=plan.generates, quantised=bool(quantize), half=precision == "fp16"
                    )
                )
    click.echo(verdict)


def _from_table_library(source: Path, out: Path, sample: Path | None) -> None:
    start_logging("server", "text", "warning")
    with explaining(f"cannot convert {source}: "), staged(out) as folder:
        answers = tabular.export(source, sample, folder)
        with progress.stage("Serving the export, to compare it with the original"):
            verdict = uvloop.run(
                compare(folder, answers, generates=False, quantised=False, max_error=_MAX_TABULAR_ERROR)
            )
        notes = tabular.notes(folder, sample)
    click.echo(f"{verdict}\n{notes}")
