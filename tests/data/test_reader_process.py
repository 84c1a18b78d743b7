"""The subprocess that reads a stream, compared with the reader that runs in this process."""

import json
import logging
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from ds_lowrank.data import DataSpec, prepare_corpus
from ds_lowrank.data.reader_process import open_training_reader
from ds_lowrank.data.tokenizer import train_tokenizer
from ds_lowrank.errors import RunError, UserError
from tests.data.support import make_documents, open_sources, read_sequences, write_file

TIMEOUT_SECONDS = 120


def find_reader_processes(parent_pid=None):
    children = psutil.Process(parent_pid).children()
    return [child for child in children if is_running(child) and "run_subprocess" in " ".join(child.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.fixture
def corpus():
    return open_sources(write_file("a.jsonl", make_documents(50)), stream=True)


@pytest.fixture
def reader(corpus):
    with closing(open_training_reader(corpus, 16, 0)) as reader:
        yield reader


@pytest.mark.parametrize(
    ("sources", "options", "padded"),
    [
        ("a.jsonl b.txt", {"tokenizer": "bpe"}, False),
        ("a.jsonl b.txt", {"reading_version": 1}, True),
        ("prepared b.txt demo-validation", {"weights": (3, 2, 1)}, True),
    ],
)
def test_subprocess_matches_in_process_reader(sources, options, padded):
    texts = [*make_documents(60), "a literal <|endoftext|> stays text"]
    write_file("a.jsonl", texts)
    write_file("b.txt", "\n<|endoftext|>\n".join(make_documents(40, seed=1)))
    train_tokenizer(texts, 300).save_pretrained("bpe")
    prepare_corpus(DataSpec(("a.jsonl",)), Path("prepared"))
    corpus, generator = open_sources(*sources.split(), stream=True, **options), random.Random(0)
    with (
        closing(corpus.training_rows(16, 5, padded=padded)) as expected,
        closing(open_training_reader(corpus, 16, 5, padded=padded)) as actual,
    ):
        assert actual.state_dict() == expected.state_dict()
        for index in range(20):
            if index == 10:
                actual.take(3)
                actual.load_state_dict(json.loads(json.dumps(expected.state_dict())))
            count = generator.choice([0, 1, 7, 150])
            np.testing.assert_array_equal(actual.take(count), expected.take(count), strict=True)
            assert actual.state_dict() == expected.state_dict()
            assert (actual.epoch, actual.epochs) == (expected.epoch, expected.epochs)
            assert actual.estimated_epoch == expected.estimated_epoch
        [process] = find_reader_processes()
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
    assert not process.is_running()


def test_subprocess_supports_hub_stream_and_python_tokenizer(hub):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained("byt5")
    hub["owner/set", None] = {"train": [write_file(f"{seed}.jsonl", make_documents(20, seed)) for seed in range(2)]}
    corpus = open_sources("owner/set", tokenizer="byt5")
    with closing(open_training_reader(corpus, 16, 0)) as reader:
        assert np.array_equal(reader.take(200), read_sequences(corpus, 200))


def test_cached_tokens_start_no_subprocess():
    with closing(open_training_reader(open_sources(write_file("a.jsonl", make_documents(50))), 16, 0)) as reader:
        reader.take(4)
        assert not find_reader_processes()


def test_load_state_dict_rejects_other_seed(corpus, reader):
    with pytest.raises(UserError, match="another seed"):
        reader.load_state_dict(corpus.training_rows(16, 1).state_dict())


@pytest.mark.parametrize(
    ("path", "content", "error_type", "message"),
    [("a.txt", b"", RunError, "no tokens in a full epoch"), ("b.bin", b"\xff" * 400, UserError, "token id 65535")],
    ids=["RunError", "UserError"],
)
def test_subprocess_error_keeps_type_and_message(path, content, error_type, message):
    sources = write_file("a.txt", "some text"), write_file("b.bin", np.arange(200, dtype="<u2").tobytes())
    reader = open_training_reader(open_sources(*sources, weights=(1, 1), stream=True, token_dtype="uint16"), 16, 0)
    state = reader.state_dict()
    write_file(path, content)
    with pytest.raises(error_type, match=message):
        reader.take(4)
    assert reader.state_dict() == state
    assert not find_reader_processes()


def test_retry_is_logged_in_parent_and_loses_no_sequence(corpus, reader, caplog, monkeypatch):
    expected = read_sequences(corpus, 40)
    moved = Path("a.jsonl").rename("moved")

    def restore_file(record):
        if moved.exists():
            moved.rename("a.jsonl")
        return True

    monkeypatch.setattr(logging.getLogger("ds_lowrank.data.shards"), "filters", [restore_file])
    assert np.array_equal(reader.take(40), expected)
    assert "a.jsonl failed. Retrying in 2 s" in caplog.text


class WarningShard:
    name = "warning"

    def iter_documents(self):
        warnings.warn("a library's warning", FutureWarning, stacklevel=1)
        yield "some text " * 10


def test_python_warning_is_issued_in_parent(corpus):
    corpus.shards = [WarningShard()]
    with closing(open_training_reader(corpus, 16, 0)) as reader, pytest.warns(FutureWarning, match="a library's"):
        reader.take(1)


def test_subprocess_ignores_stop_signals_from_startup(corpus, reader):
    from ds_lowrank.distributed.signals import STOP_SIGNALS

    with ThreadPoolExecutor(1) as executor:
        first_batch = executor.submit(reader.take, 20)
        [process] = wait_until(find_reader_processes)
        while not first_batch.done():
            for number in STOP_SIGNALS:
                process.send_signal(number)
            time.sleep(0.01)
    assert np.array_equal(np.concatenate([first_batch.result(), reader.take(20)]), read_sequences(corpus, 40))


def test_killed_subprocess_raises_and_keeps_position(corpus, reader):
    first_batch = reader.take(20)
    [process] = find_reader_processes()
    process.kill()
    with pytest.raises(RunError, match=rf"reads the training data \(pid {process.pid}\) was killed by SIGKILL"):
        reader.take(20)
    assert np.array_equal(np.concatenate([first_batch, reader.take(20)]), read_sequences(corpus, 40))


def test_closing_batch_loader_kills_stalled_subprocess(reader):
    from ds_lowrank.training.batches import DistributedBatchLoader

    Path("a.jsonl").unlink()
    os.mkfifo("a.jsonl")
    batches = DistributedBatchLoader(reader, 4, 16, 1)
    with Path("a.jsonl").open("wb"):  # opens once the subprocess reads the FIFO, and stalls that read
        [process] = find_reader_processes()
        batches.close()
        assert not process.is_running()


def test_subprocess_skips_main_and_exits_with_parent(corpus):
    write_file("corpus.pickle", pickle.dumps(corpus))
    script = """
import pickle, pathlib
from ds_lowrank.data.reader_process import open_training_reader
print("main", flush=True)
open_training_reader(pickle.loads(pathlib.Path("corpus.pickle").read_bytes()), 16, 0).take(1)
"""
    Path("a.jsonl").unlink()
    os.mkfifo("a.jsonl")
    with (
        subprocess.Popen([sys.executable, write_file("main.py", script)], stdout=subprocess.PIPE) as parent,
        Path("a.jsonl").open("wb"),  # opens once the subprocess reads the FIFO, and stalls that read
    ):
        [process] = find_reader_processes(parent.pid)
        parent.send_signal(signal.SIGKILL)
        wait_until(lambda: not is_running(process))
        assert parent.stdout.read() == b"main\n"
