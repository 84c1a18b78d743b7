import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

from ds_lowrank.data import DataSpec, open_with_validation, prepare_corpus
from ds_lowrank.data.shards import DemoShard
from ds_lowrank.errors import UserError
from tests.data.support import decode_documents, write_file


def open_corpora(training, validation, **options):
    return open_with_validation(DataSpec(tuple(training.split()), **options), tuple(validation.split()))


@pytest.fixture
def equivalent_sources(hub):
    """The text "two" in every kind of source, and "one" beside it."""
    write_file("one.txt", "one")
    Path("link.txt").symlink_to(write_file("two.txt", "two"))
    write_file("copy.txt", "two")
    write_file("saved-again.jsonl.gz", gzip.compress(b'{"text": "two"}'))
    prepare_corpus(DataSpec(("two.txt",)), Path("tokens"))
    prepare_corpus(DataSpec(("two.txt",)), Path("tokens-again"))
    for name in ("two.bin", "copy.bin"):
        shutil.copy("tokens/tokens.bin", name)
    hub["owner/set", None] = {"train": [write_file("hub.jsonl", ["two"])]}
    prepare_corpus(DataSpec(("owner/set",)), Path("hub-tokens"))


@pytest.mark.parametrize(
    ("training", "validation"),
    [
        *(("two.txt", name) for name in ("link.txt", "copy.txt", "saved-again.jsonl.gz", "tokens")),
        *(("tokens", name) for name in ("copy.txt", "tokens-again", "two.bin")),
        ("two.bin", "copy.bin"),
        ("two.bin", "tokens"),
        ("owner/set", "hub-tokens"),
        ("hub-tokens", "owner/set"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_training_excludes_copies_of_validation_data(training, validation, stream, equivalent_sources, caplog):
    options = {"token_dtype": "uint16", "stream": stream}
    assert [*map(decode_documents, open_corpora(f"one.txt {training}", validation, **options))] == [["one"], ["two"]]
    assert f"Training excludes {training}" in caplog.text
    if validation != "link.txt":
        with pytest.raises(UserError, match="contains all of --data"):
            open_corpora(training, validation, **options)


@pytest.mark.parametrize("sources", ["set", "set/*.txt"])
def test_training_excludes_validation_files_in_its_directory(sources):
    write_file("set/a.txt", "one")
    write_file("set/b.txt", "two")
    assert [*map(decode_documents, open_corpora(sources, "set/b.txt"))] == [["one"], ["two"]]


@pytest.mark.parametrize("validation", ["copy.txt", "tokens"])
def test_directory_prepared_partly_from_validation_files_is_rejected(validation, equivalent_sources):
    prepare_corpus(DataSpec(("one.txt", "two.txt")), Path("both"))
    assert decode_documents(open_corpora("both", write_file("other.txt", "three"))[1]) == ["three"]
    with pytest.raises(UserError, match=f"both was prepared from {validation} too"):
        open_corpora("both", f"other.txt {validation}")


def test_overlap_is_allowed_only_for_explicitly_named_files(caplog):
    path = write_file("set/a.txt", "one")
    assert [*map(decode_documents, open_corpora("set/a.txt", path))] == [["one"], ["one"]]
    assert "not held out" in caplog.text
    with pytest.raises(UserError, match="contains all of --data set"):
        open_corpora("set", "set")


@pytest.mark.parametrize("training", ["all.txt", "all.txt streamed", "tokens", "all.npy", "owner/set"])
def test_validation_excerpt_of_training_data_is_rejected(training, hub, caplog):
    text, other = ("\n".join(DemoShard(name).texts) for name in ("demo", "demo-validation"))
    prepare_corpus(DataSpec((write_file("all.txt", text),)), Path("tokens"))
    np.save("all.npy", np.frombuffer(text.encode(), np.uint8))
    hub["owner/set", None] = {"train": [write_file("hub.jsonl", [text])]}
    options = {"stream": training.endswith("streamed")}
    training = training.split()[0]
    open_corpora(training, write_file("other.txt", other[:9000]), **options)
    assert "verbatim" not in caplog.text
    open_corpora(training, write_file("some.txt", other[:9000] + text[-2500:]), **options)
    assert "verbatim" in caplog.text
    write_file("tail.txt", text[-9001:])
    with pytest.raises(UserError, match=r"About (9\d|100)% of --eval-data tail.txt is also in the training data"):
        open_corpora(training, "other.txt tail.txt", **options)


def test_demo_validation_is_held_out(caplog):
    open_corpora("demo", "demo-validation")
    assert not caplog.text
