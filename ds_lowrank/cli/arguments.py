"""Builds each subcommand's parser from its `Flags` model, so that a flag is declared once."""

import argparse
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from ds_lowrank import __version__
from ds_lowrank.errors import UserError, format_suggestion
from ds_lowrank.settings import TOPICS, DataConfig, JobConfig, PlanArguments, Settings, TrainArguments, format_flag

POSITIONAL = ("path", "paths")
_METAVARS = {int: "N", float: "X", Path: "PATH", ByteSize: "SIZE"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _walk_annotation(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _walk_annotation(inner)


def _format_help(field: FieldInfo) -> str:
    default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    if field.is_required() or default is None or default is False or default == "":
        return f"{field.description}"
    return f"{field.description}. Default: {'on' if default is True else default}"


def _get_metavar(name: str, parts: list[Any]) -> str:
    if choices := [value for part in parts if get_origin(part) is Literal for value in get_args(part)]:
        return "|".join(choices)
    return next(
        (value for value_type, value in _METAVARS.items() if value_type in parts), name.rpartition("_")[2].upper()
    )


def _add_flags(parser: argparse.ArgumentParser, flags: type[Settings]) -> None:
    groups = {topic: parser.add_argument_group(title) for topic, title in TOPICS.items() if issubclass(flags, topic)}
    for name, field in sorted(flags.model_fields.items(), key=lambda item: not item[1].is_required()):
        parts = list(_walk_annotation(field.annotation))
        is_sequence = any(get_origin(part) is tuple for part in parts)
        text = argparse.SUPPRESS if name in flags.hidden_flags else _format_help(field).replace("%", "%%")
        options: dict[str, Any] = {"help": text}
        if name in POSITIONAL:
            parser.add_argument(name, metavar="PATH", nargs="+" if is_sequence else None, **options)
            continue
        if bool in parts:
            # A resumed run inherits the job's boolean flags, so each needs a --no- form.
            is_opt_in = field.default is False and name not in JobConfig.model_fields
            options["action"] = "store_true" if is_opt_in else argparse.BooleanOptionalAction
        else:
            options["metavar"] = _get_metavar(name, parts)
            options |= {"nargs": "+", "action": "extend"} if is_sequence else {}
        group = next((group for topic, group in groups.items() if name in topic.model_fields), parser)
        options |= {"dest": name, "default": argparse.SUPPRESS, "required": field.is_required()}
        group.add_argument(format_flag(name), **options)
    if issubclass(flags, TrainArguments):
        text = "Stop validating, where a resume would keep --eval-data"
        groups[DataConfig].add_argument(
            "--no-eval-data", dest="eval_data", action="store_const", const=[], default=argparse.SUPPRESS, help=text
        )
    if issubclass(flags, PlanArguments):
        parser.epilog = "It also takes the other flags of `train`. They do not change memory or speed."


def parse_arguments(arguments: Sequence[str], subcommands: Sequence[str]) -> tuple[str, Settings]:
    """Return the subcommand's name and its validated flags. Raises UserError for invalid `arguments`."""
    # The deepspeed launcher adds --local_rank, which repeats LOCAL_RANK. DeepSpeed scripts commonly take --deepspeed.
    argv = [
        argument for argument in arguments if not argument.startswith("--local_rank=") and argument != "--deepspeed"
    ]
    argv = [_normalize_flag(argument) for argument in argv] or ["--help"]
    parser = _Parser(prog="ds-lowrank", description="Pre-train low-rank language models on DeepSpeed.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="subcommand", metavar="SUBCOMMAND", required=True)
    if not argv[0].startswith("-") and argv[0] not in subcommands:
        hint = format_suggestion(argv[0], subcommands)
        parser.error(f"There is no subcommand {argv[0]!r}.{hint} Use one of {', '.join(subcommands)}")
    for subcommand in [argv[0]] if argv[0] in subcommands else subcommands:
        module = import_module(f"ds_lowrank.cli.{subcommand}")
        subparser = subparsers.add_parser(
            subcommand,
            help=module.__doc__,
            description=f"{module.__doc__}\n\nexample:\n  ds-lowrank {subcommand} {module.EXAMPLE}",
            usage=f"ds-lowrank {subcommand} [options]",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        _add_flags(subparser, module.Flags)
    parsed, unknown = parser.parse_known_args(argv)
    values = vars(parsed)
    if unknown:
        hint = format_suggestion(unknown[0].partition("=")[0], map(format_flag, module.Flags.model_fields))
        raise UserError(f"{values['subcommand']} does not take {unknown[0]}.{hint}")
    return values.pop("subcommand"), module.Flags.from_values(**values)


def _normalize_flag(argument: str) -> str:
    """Return the canonical spelling of a flag, in whose name dashes and underscores are equivalent."""
    name, equals, value = argument.partition("=")
    return format_flag(name[2:].replace("-", "_")) + equals + value if name.startswith("--") else argument
