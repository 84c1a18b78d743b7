import os
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest

from ds_lowrank.data import DataSpec, open_corpus, open_with_validation
from ds_lowrank.errors import UserError
from tests.data.support import decode_documents, make_documents, open_sources, write_file


def test_directories_and_globs_resolve_to_data_files(caplog):
    for name, content in {"b.txt": "two", "a.jsonl": ["one"], "sub/c.txt": "three", "sub/empty.txt": ""}.items():
        write_file(f"set [1]/{name}", content)
    for name in ("README.md", ".DS_Store", "LICENSE"):
        write_file(f"set [1]/{name}", "not data")
    for source in ("set [1]", "set [1]/*", "set [1]/**", "set*"):
        assert decode_documents(open_sources(source)) == ["one", "two", "three"]
    assert "empty.txt" in caplog.text
    assert decode_documents(open_sources("set [1]/**/*.txt", "set [1]/a.jsonl")) == ["two", "three", "one"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.with_suffix(".pdf").touch(), r"format of set/odd\.pdf"),
        (lambda path: path.symlink_to("gone"), r"odd\.txt is missing"),
        (lambda path: path.symlink_to("."), "symlink to a directory that contains it"),
        (os.mkfifo, "pipe"),
        (lambda path: path.with_suffix(".npy").touch(), "both token files"),
    ],
)
def test_unreadable_directory_entries_are_rejected(make, cause):
    write_file("set/a.txt", "one")
    make(Path("set/odd.txt"))
    with pytest.raises(UserError, match=cause):
        open_sources("set")


@pytest.mark.parametrize(
    "source", ["data/train.jsonl", "data/train.jsnol", "here/train", "here/*.txt", "corpus", "/a/b"]
)
def test_mistyped_path_is_not_requested_from_hub(source):
    Path("here").mkdir()
    with pytest.raises(UserError, match="no such file or directory"):
        open_sources(source)


@pytest.mark.parametrize(
    "fields",
    [
        {"sources": ()},
        {"sources": ("",)},
        {"sources": ("a",), "token_dtype": "int8"},
        {"sources": ("a",), "reading_version": 3},
    ],
)
def test_invalid_specs_are_rejected(fields):
    with pytest.raises(UserError, match="--"):
        DataSpec(**fields)


@pytest.mark.parametrize("source", ["saved", "owner/set:en"])
def test_split_selection_follows_spec(source, hub):
    texts = {"train": ["a", "b"], "validation": ["c", "d"], "test": ["e", "f"]}
    saved = {split: datasets.Dataset.from_dict({"text": rows}) for split, rows in texts.items()}
    datasets.DatasetDict(saved).save_to_disk("saved", num_shards=dict.fromkeys(texts, 2))
    hub["owner/set", "en"] = {split: [write_file(f"{split}.jsonl", rows)] for split, rows in texts.items()}
    assert decode_documents(open_corpus(DataSpec((source,)))) == texts["train"]
    assert decode_documents(open_corpus(DataSpec((source,)), evaluation=True)) == texts["validation"]
    assert decode_documents(open_corpus(DataSpec((source,), split="test"), evaluation=True)) == texts["test"]
    with pytest.raises(UserError, match="train, validation, test with --split"):
        open_corpus(DataSpec((source,), split="dev"))
    with pytest.raises(UserError, match="no column 'body'"):
        open_corpus(DataSpec((source,), text_column="body"))


@pytest.mark.parametrize("source", ["saved", "owner/set:en"])
@pytest.mark.parametrize(
    ("splits", "outcome"),
    [("train test", "test"), ("test dev train", "dev"), ("train", "contains all of"), ("train extra", "no split")],
)
def test_validation_never_falls_back_to_training_split(source, splits, outcome, hub):
    saved = {split: datasets.Dataset.from_dict({"text": [split]}) for split in splits.split()}
    datasets.DatasetDict(saved).save_to_disk("saved")
    hub["owner/set", "en"] = {split: [write_file(f"{split}.jsonl", [split])] for split in saved}
    if outcome in saved:
        assert [*map(decode_documents, open_with_validation(DataSpec((source,)), (source,)))] == [["train"], [outcome]]
    else:
        with pytest.raises(UserError, match=outcome):
            open_with_validation(DataSpec((source,)), (source,))


@pytest.mark.parametrize("stream", [False, True])
def test_whole_files_keep_line_breaks(stream):
    write_file("set/a.MD", "\ufeff\r\n# One\r\n\r\n  two\r\n")
    write_file("set/b.jsonl", ["three", "four"])
    write_file("set/c.txt", "\n \n")
    by_line, whole = (open_sources("set", whole_files=whole, stream=stream) for whole in (False, True))
    assert decode_documents(by_line) == ["# One", "  two", "three", "four"]
    assert decode_documents(whole) == ["# One\n\n  two", "three", "four"]
    assert whole.fingerprint != by_line.fingerprint


@pytest.mark.parametrize("stream", [False, True])
def test_duplicate_file_is_read_once(stream):
    write_file("set/a.txt", "one")
    write_file("set/b.txt", "two")
    assert decode_documents(open_sources("set/b.txt", "set", "./set/b.txt", "set/*", stream=stream)) == ["two", "one"]


@pytest.mark.parametrize(
    ("source", "setting", "flag"),
    [
        ("a.txt", {"text_column": "body"}, "--text-column"),
        ("a.jsonl", {"token_dtype": "uint16"}, "--token-dtype"),
        ("a.jsonl", {"whole_files": False}, "--no-whole-files"),
        ("a.npy", {"stream": True}, "--stream"),
        ("a.txt", {"stream": True, "whole_files": False}, None),
    ],
)
def test_ignored_flag_logs_warning(source, setting, flag, caplog):
    write_file("a.txt", "one")
    write_file("a.jsonl", ["one"])
    np.save("a.npy", np.arange(9))
    open_with_validation(DataSpec((source,), **setting), ())
    assert [message.split()[0] for message in caplog.messages] == ([flag] if flag else [])


def test_unknown_hub_name_is_rejected():
    with pytest.raises(UserError, match=r"owner/set-v1\.5 is not a file or directory, and cannot be read as a hub"):
        open_sources("owner/set-v1.5")


def test_demo_splits_are_disjoint():
    training, validation = decode_documents(open_sources("demo")), decode_documents(open_sources("demo-validation"))
    assert len(training) > 5 * len(validation) > 0
    assert not set(training) & set(validation)


def test_demo_prepared_and_token_sources_do_not_import_datasets():
    np.arange(99, dtype="<u2").tofile("a.npy")
    script = """
import sys
sys.modules["datasets"] = sys.modules["pyarrow"] = None
from ds_lowrank.data import DataSpec, open_corpus, prepare_corpus
prepare_corpus(DataSpec(("demo",)), "prepared")
for sources, stream in [(("demo", "prepared", "a.npy"), False), (("demo",), True)]:
    print(open_corpus(DataSpec(sources, token_dtype="uint16", stream=stream)).training_rows(8, 0).take(2).shape)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "(2, 8)\n" * 2), result.stderr


@pytest.mark.parametrize("stream", [False, True])
def test_fingerprint_depends_on_content_not_path(stream):
    write_file("here/a.jsonl", make_documents(20))
    shutil.copytree("here", "there")
    write_file("other/a.jsonl", [text.replace("0007", "0070") for text in make_documents(20)])
    here, there, other = (open_sources(name, stream=stream).fingerprint for name in ("here", "there", "other"))
    assert here == there != other
