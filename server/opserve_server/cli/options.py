"""Command-line options. Those for settings are made from the schema, so the two cannot drift apart."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from opserve_server.base.config.parsing import fields_of
from opserve_server.base.config.schema import flag_name
from opserve_server.cli import paddle_flags

_Command = TypeVar("_Command", bound=Callable[..., Any])


class _Whole(click.types.StringParamType):
    """A variable holds one value, even if that has spaces in it."""

    envvar_list_splitter = "\n"


class _Chain(_Whole):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return tuple(value.split(paddle_flags.CHAIN_SEPARATOR))


class ModelsCommand(click.Command):
    """A command that loads models. It takes Paddle Serving's flags, and a first model with no --model before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Other first words are Paddle Serving's verbs.
        names_model = args and not args[0].startswith("-") and (not args[0].isalpha() or Path(args[0]).is_dir())
        translated, notes = paddle_flags.translate(["--model", *args] if names_model else args)
        for note in notes:
            click.echo(f"Note: {note}")
        return super().parse_args(ctx, translated)


config_option = click.option(
    "--config", type=Path, metavar="FILE", envvar="OPSERVE_CONFIG", help="A YAML configuration file."
)
_MODEL_HELP = (
    "An .onnx file, an ONNX or Paddle folder, hf:OWNER/REPO or builtin:example. Repeat the flag to serve "
    "several. With several values, each model runs on the outputs of the one before."
)
_NAME_HELP = "The model's name in URLs; one for each --model.  [default: its file's or folder's]"
_APP_HELP = "A SimpleServer application, such as server:app, or a Paddle Serving script with its arguments."


def model_options(command: _Command) -> _Command:
    for option in (
        click.option("--name", type=_Whole(), multiple=True, metavar="NAME", envvar="OPSERVE_NAME", help=_NAME_HELP),
        click.option(
            "--model", type=_Chain(), multiple=True, metavar="PATH...", envvar="OPSERVE_MODEL", help=_MODEL_HELP
        ),
        click.option("--app", metavar="MODULE:NAME|FILE.py", envvar="OPSERVE_APP", help=_APP_HELP),
        config_option,
    ):
        command = option(command)
    return command


def settings_options(*schemas: type) -> Callable[[_Command], _Command]:
    """A flag that is not given arrives as None, so that a variable or the file can set it."""

    def add(command: _Command) -> _Command:
        for key, field in reversed([item for schema in schemas for item in fields_of(schema).items()]):
            is_switch = field.default is False
            default = (
                "" if "[default" in field.metadata["help"] or not field.default else f"  [default: {field.default}]"
            )
            command = click.option(
                flag_name(key),
                *([field.metadata["also"], key] if "also" in field.metadata else []),
                multiple=field.default == (),
                is_flag=is_switch,
                default=None,
                metavar=field.metadata["metavar"],
                help=field.metadata["help"] + default,
            )(command)
        return command

    return add
