import re

import pytest

from ds_lowrank.cli import SUBCOMMANDS
from ds_lowrank.cli.arguments import parse_arguments
from ds_lowrank.settings import JobConfig, format_flag


def parse_help(subcommand, capsys):
    """Map each flag in the help of `subcommand` to its section heading."""
    with pytest.raises(SystemExit):
        parse_arguments([subcommand, "--help"], SUBCOMMANDS)
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.M)
    return {name: heading for heading, body in sections for name in re.findall(r"^  (--[\w-]+)", body, re.M)}


def test_train_help_groups_flags_by_topic(capsys):
    flags = parse_help("train", capsys)
    assert set(map(format_flag, JobConfig.model_fields)) - set(flags) == {"--reading-version"}
    assert [flags[name] for name in ("--set", "--weights", "--lr")] == ["model", "data", "optimizer and schedule"]


@pytest.mark.parametrize("subcommand", ["plan", "profile", "sweep"])
def test_help_omits_unused_flags_that_parser_accepts(subcommand, capsys):
    flags = parse_help(subcommand, capsys).keys()
    assert flags >= {"--model", "--seq-len", "--tokenizer", "--optimizer", "--micro-batch", "--world-size"}
    assert flags.isdisjoint({"--lr", "--save-every", "--eval-data", "--text-column"})
    assert parse_arguments([subcommand, "--lr", "0.1", "--budget", "1GiB", "--output", "x"], SUBCOMMANDS)[1].lr == 0.1
