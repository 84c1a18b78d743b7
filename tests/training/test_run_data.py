"""The data summary and data validation of a run, before its first step."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

from ds_lowrank.data import DataSpec, prepare_corpus
from ds_lowrank.errors import UserError
from ds_lowrank.reporting.console import create_console
from ds_lowrank.settings import JobConfig
from ds_lowrank.training.run_data import RunData, with_prepared_settings
from tests.data.conftest import hub  # noqa: F401  (an autouse fixture)


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_LOWRANK_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


def write_jsonl(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def describe_data(**settings):
    job, data, text = JobConfig.from_values(seq_len=32, steps=25, **settings), RunData(), io.StringIO()
    data.open_corpora(job, create_console(text))
    data.print_epochs(job, 4, create_console(text))
    return text.getvalue()


@pytest.mark.parametrize(
    "settings",
    [
        {"data": "book.txt"},
        {"data": "book.txt", "stream": True},
        {"data": "endless.npy"},
        {"data": "short.jsonl", "eval_data": "book.txt"},
    ],
    ids=str,
)
def test_padding_that_discards_most_text_is_rejected(settings):
    Path("book.txt").write_text("A long book.\n" * 999)
    write_jsonl("short.jsonl", [f"document {index}" for index in range(50)])
    np.save("endless.npy", np.arange(9999) % 200)
    assert "epochs" in describe_data(**settings)
    with pytest.raises(UserError, match=r"only 0\.\d% of (book.txt|endless.npy)"):
        describe_data(padded=True, **settings)


@pytest.mark.parametrize(("stream", "qualifier"), [(False, ""), (True, "about ")])
def test_print_epochs_reports_epoch_count(stream, qualifier):
    path = write_jsonl("a.jsonl", ["x" * 79] * 50)
    assert f"100 sequences: {qualifier}0.8 epochs." in describe_data(data=path, stream=stream)
    padded = describe_data(data=path, stream=stream, padded=True)
    assert f"100 sequences: {qualifier}2 epochs, of which padding keeps {qualifier}40% of the tokens." in padded


def test_whole_files_defaults_to_prepared_data_setting():
    Path("a.txt").write_text("one\ntwo")
    for name, whole_files in (("whole", True), ("lines", False)):
        prepare_corpus(DataSpec(("a.txt",), whole_files=whole_files), Path(name))
        assert with_prepared_settings(JobConfig.from_values(data=name)).whole_files == whole_files
    assert with_prepared_settings(JobConfig.from_values(data="lines", whole_files=True)).whole_files
    assert with_prepared_settings(JobConfig.from_values(data="a.txt")).whole_files


def test_print_epochs_reports_each_mixture_source(hub):  # noqa: F811
    write_jsonl("long.jsonl", ["x" * 31] * 50)
    write_jsonl("short.jsonl", ["y" * 7] * 40)
    hub["owner/set", None] = {"train": [write_jsonl("hub.jsonl", ["z" * 31])]}
    packed = describe_data(data=("long.jsonl", "short.jsonl", "owner/set"), weights=(6, 3, 1))
    assert "long.jsonl: 60.0% of the tokens, 1.2 epochs" in packed
    assert "short.jsonl: 30.0% of the tokens, 3 epochs" in packed
    assert "owner/set: 10.0% of the tokens, a stream of unknown length" in packed
    padded = describe_data(data=("long.jsonl", "short.jsonl"), weights=(1, 1), padded=True)
    assert "long.jsonl: 50.0% of the tokens, 0.4 epochs" in padded
    assert "short.jsonl: 50.0% of the tokens, 2 epochs" in padded
