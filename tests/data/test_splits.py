from pathlib import Path

import datasets
import pytest

from ds_lowrank.data import DataSpec, open_corpus, open_with_validation
from ds_lowrank.errors import UserError
from tests.data.support import decode_documents, open_sources, write_file

CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: big/*
  - split: validation
    path: [small/a.jsonl]
---
"""


def write_files(names):
    """Each file contains its own name."""
    for name in names.split():
        write_file(f"set/{name}", [name] if name.endswith("l") else name)


@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl data/validation-00000-of-00001.jsonl "
        "data/unsupervised-00000-of-00001.jsonl",
        "train.jsonl dev.jsonl test.jsonl notes.jsonl",
        "en/c4-train.00000.jsonl en/c4-validation.00000.jsonl",
        "train/a.jsonl train/test-cases.jsonl val/a.jsonl testing/a.jsonl",
        "wiki_training_1.jsonl wiki_val_1.jsonl constraint.jsonl",
        "big/a.jsonl big/b.jsonl small/a.jsonl small/b.jsonl",
    ],
    ids=lambda names: names.split()[0],
)
def test_directory_splits_match_datasets_library(names, tmp_path, monkeypatch):
    write_files(names)
    write_file("set/README.md", CARD if "big" in names else "About")
    builder = datasets.load_dataset_builder(str(tmp_path / "set"), cache_dir=tmp_path / ".hub")
    expected = {
        split: [Path(file).relative_to(tmp_path / "set").as_posix() for file in files]
        for split, files in builder.config.data_files.items()
    }
    for split, files in expected.items():
        assert decode_documents(open_corpus(DataSpec(("set",), split=split))) == files
    for source in ("set", "set/**/*.jsonl"):
        corpora = open_with_validation(DataSpec((source,)), (source,))
        assert [*map(decode_documents, corpora)] == [expected["train"], expected["validation"]]
    with pytest.raises(UserError, match="no split 'nonsense'"):
        open_corpus(DataSpec(("set",), split="nonsense"))


@pytest.mark.parametrize(
    ("names", "excluded"),
    [
        ("a-long-chapter.md another-long-chapter.md testing.md training.md", ""),
        ("great-train-robbery.txt other.txt", ""),
        ("test.txt", ""),
        ("a.txt b.txt valid.txt", "valid.txt"),
        ("Test.TXT Train.TXT", "Test.TXT"),
    ],
)
def test_split_keyword_in_file_name_drops_no_training_text(names, excluded, caplog):
    write_files(names)
    assert decode_documents(open_sources("set")) == [name for name in names.split() if name != excluded]
    assert f"and not set/{excluded}" in caplog.text if excluded else not caplog.text


def test_inapplicable_split_is_rejected():
    write_files("a.txt b.txt")
    assert decode_documents(open_sources("set", split="train")) == ["a.txt", "b.txt"]
    for source in ("set", "set/a.txt", "demo"):
        with pytest.raises(UserError, match="has no splits"):
            open_sources(source, split="validation")


def test_dataset_card_accepts_trailing_spaces():
    write_files("big/a.jsonl small/a.jsonl")
    write_file("set/README.md", CARD.replace("\n", " \n"))
    assert decode_documents(open_corpus(DataSpec(("set",)))) == ["big/a.jsonl"]
