import json
import random
import threading
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from ds_lowrank.data import PADDING, shards, stored, streamed
from ds_lowrank.data.formats import TextFile
from ds_lowrank.data.permutation import make_permutation, shuffle_indices
from ds_lowrank.errors import RunError, UserError
from tests.data.support import make_documents, open_sources, read_sequences, write_file

END = 256
packed_and_padded = pytest.mark.parametrize("padded", [False, True])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streamed, "WINDOW_CHARACTERS", 400)
    monkeypatch.setattr(stored, "CHUNK_TOKENS", 101)
    monkeypatch.setattr(stored, "ORDER_BLOCK", 64)


@pytest.fixture
def texts():
    return make_documents(200)


@pytest.fixture
def files(texts):
    ranges = [(0, 3), (3, 10), (10, 10), (10, 90), (90, 200)]
    return [write_file(f"set/{n}.jsonl", texts[start:end]) for n, (start, end) in enumerate(ranges)]


@pytest.fixture(params=["stored", "streamed", "hub"])
def corpus(request, files, hub):
    hub["owner/set", None] = {"train": files[:2] + files[3:]}
    return open_sources("owner/set" if request.param == "hub" else "set", stream=request.param == "streamed")


def encode_texts(texts):
    return [id_ for text in texts for id_ in (*text.encode(), END)]


def pad_document(text, seq_len):
    return ([*text.encode()[: seq_len - 1], END] + [PADDING] * seq_len)[:seq_len]


@packed_and_padded
def test_order_depends_only_on_seed(corpus, padded):
    expected, generator = read_sequences(corpus, 600, padded=padded), random.Random(0)
    assert (expected.shape, expected.dtype) == ((600, 16), np.int64)
    with closing(corpus.training_rows(16, 0, padded=padded)) as reader:
        batches = [reader.take(generator.choice([0, 1, 7, 7, 64])) for _ in range(80)]
    assert np.array_equal(np.concatenate(batches)[:600], expected)
    assert not np.array_equal(read_sequences(corpus, 600, seed=1, padded=padded), expected)


@packed_and_padded
def test_resume_is_exact_at_any_position(corpus, padded):
    expected, generator = read_sequences(corpus, 900, padded=padded), random.Random(1)
    taken, state = 0, None
    while taken < 800:
        with closing(corpus.training_rows(16, 0, padded=padded)) as reader:
            if state:
                reader.take(generator.randrange(3))  # loading also rewinds a reader that is in use
                reader.load_state_dict(json.loads(state))
            count = generator.randrange(100)
            assert np.array_equal(reader.take(count), expected[taken : taken + count])
            taken, state = taken + count, json.dumps(reader.state_dict())


def test_padded_epoch_is_new_permutation_of_documents(corpus, texts):
    first, second = read_sequences(corpus, 400, padded=True).reshape(2, 200, 16).tolist()
    assert sorted(first) == sorted(second) == [pad_document(text, 16) for text in texts]
    assert sorted(first) != first != second


def test_packed_epoch_contains_each_token_once(corpus, texts):
    sequence_count, remainder = divmod(len(encode_texts(texts)), 16)
    actual, expected = Counter(read_sequences(corpus, sequence_count).ravel().tolist()), Counter(encode_texts(texts))
    max_missing = remainder if corpus.token_count is None else remainder + 16
    assert (expected - actual).total() <= max_missing
    assert PADDING not in actual


def test_stored_sequences_partition_corpus(files, texts):
    ids = encode_texts(texts)
    expected = np.resize(ids, (-(-len(ids) // 16), 16))  # the last sequence wraps around
    reader = open_sources("set").training_rows(16, 0)
    first, second = reader.take(len(expected)).tolist(), reader.take(len(expected)).tolist()
    assert sorted(first) == sorted(second) == sorted(expected.tolist())
    assert first != second
    assert reader.epoch == 2


def test_resume_does_not_replay_data(files):
    reader = open_sources("set").training_rows(16, 0)
    reader.load_state_dict(reader.state_dict() | {"position": 10**15})
    assert reader.take(2).shape == (2, 16)


def test_resumed_stream_opens_no_finished_shard(texts, monkeypatch):
    corpus = open_sources(*(write_file(f"{n}.jsonl", texts[n::50]) for n in range(50)), stream=True)
    with closing(corpus.training_rows(16, 0, padded=True)) as reader:
        seen = {int(bytes(row[:4].tolist())) % 50 for row in reader.take(60)}
        reader.take(60)
        state, expected = reader.state_dict(), reader.take(5)
    for n in seen:
        write_file(f"{n}.jsonl", "no longer JSON")
    with closing(corpus.training_rows(16, 0, padded=True)) as reader:
        reader.load_state_dict(state)
        assert np.array_equal(reader.take(5), expected)


def test_state_with_other_settings_is_rejected(corpus):
    state = corpus.training_rows(16, 0).state_dict()
    others = {
        "seed": corpus.training_rows(16, 1),
        "seq_len": corpus.training_rows(8, 0),
        "padded": corpus.training_rows(16, 0, padded=True),
        "corpus": open_sources("demo-validation").training_rows(16, 0),
    }
    for name, reader in others.items():
        with pytest.raises(UserError, match=f"another {name}"):
            reader.load_state_dict(state)


@pytest.mark.parametrize(("seq_len", "cause"), [(1, "at least 2"), (5, "4 tokens, too few")])
def test_invalid_seq_len_is_rejected(seq_len, cause):
    with pytest.raises(UserError, match=cause):
        open_sources(write_file("a.txt", "abc")).training_rows(seq_len, 0)


@pytest.mark.parametrize("fault", ["failure", "stall"])
@pytest.mark.parametrize("persistent", [False, True])
def test_stream_loses_no_sequence_after_error_or_stall(fault, persistent, files, monkeypatch):
    expected = read_sequences(open_sources("set", stream=True), 300, padded=True)
    corpus = open_sources(*files, stream=True)
    iter_documents, released, fault_counts = TextFile.iter_documents, threading.Event(), Counter()

    def iter_with_faults(shard):
        for number, document in enumerate(iter_documents(shard)):
            if shard.name == files[4] and number in (20, 40, 60, 80) and (persistent or not fault_counts[number]):
                fault_counts[number] += 1
                if fault == "stall":
                    released.wait()
                raise ConnectionError("reset")
            yield document

    monkeypatch.setattr(TextFile, "iter_documents", iter_with_faults)
    monkeypatch.setattr(shards, "STALL_SECONDS", 0.2)
    with closing(corpus.training_rows(16, 0, padded=True)) as reader:
        if persistent:
            with pytest.raises(RunError, match=r"4\.jsonl at document 21 after 3 attempts"):
                reader.take(300)
            monkeypatch.setattr(TextFile, "iter_documents", iter_documents)
        assert np.array_equal(reader.take(300), expected)
    released.set()
    assert fault_counts == ({20: 3} if persistent else dict.fromkeys((20, 40, 60, 80), 1))


@pytest.mark.parametrize("persistent", [False, True])
def test_hub_rate_limit_does_not_reopen_shard(persistent, files, hub, monkeypatch):
    from datasets import config

    assert (
        config.STREAMING_READ_MAX_RETRIES * config.STREAMING_READ_RATE_LIMIT_RETRY_INTERVAL < shards.HUB_STALL_SECONDS
    )
    hub["owner/set", None] = {"train": files[3:4]}
    [shard] = open_sources("owner/set").shards
    released, opened = threading.Event(), []

    def iter_documents():
        opened.append(True)
        yield "before"
        released.wait(None if persistent else 0.4)
        yield "after"

    monkeypatch.setattr(shard, "iter_documents", iter_documents)
    monkeypatch.setattr(shards, "STALL_SECONDS", 0.01)
    if persistent:
        monkeypatch.setattr(shards, "HUB_TIMEOUT_SECONDS", 0.2)
        with pytest.raises(RunError, match=r"Cannot read owner/set train \(shard 0\) at document 2"):
            list(shards.read_with_retries(shard))
    else:
        assert list(shards.read_with_retries(shard)) == ["before", "after"]
    released.set()
    assert len(opened) == 1


@packed_and_padded
def test_limited_evaluation_samples_every_file(padded):
    for letter in "abc":
        write_file(f"set/{letter}.jsonl", [letter * 30] * 100)
    batches = open_sources("set").evaluation_batches(16, 4, padded=padded, max_tokens=450)
    seen = Counter(np.concatenate([rows for rows, _ in batches])[:, 1:].ravel().tolist())
    assert all(130 < seen[ord(letter)] < 170 for letter in "abc")


def test_close_stops_prefetch_threads(corpus):
    before = set(threading.enumerate())
    read_sequences(corpus, 5)
    threads = [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("ds-lowrank-data")]
    for thread in threads:
        thread.join(30)
    assert not any(thread.is_alive() for thread in threads)


def test_emptied_stream_raises_instead_of_looping():
    corpus = open_sources(write_file("a.txt", "some text"), stream=True)
    write_file("a.txt", "")
    with pytest.raises(RunError, match="no tokens in a full epoch"):
        read_sequences(corpus, 1)


@pytest.mark.parametrize(("seq_len", "rows"), [(2, 1000), (16, 1), (16, 7), (33, 4), (100_000, 2)])
def test_evaluation_predicts_every_token_once(corpus, texts, seq_len, rows):
    batches, sizes = zip(*corpus.evaluation_batches(seq_len, rows), strict=True)
    assert all(len(batch) == rows for batch in batches[:-1])
    stacked = np.concatenate(batches)
    assert stacked[:, 1:][stacked[:, 1:] != PADDING].tolist() == encode_texts(texts)
    assert stacked[:, 0].tolist() == [END, *stacked[:-1, -1]]
    assert sum(sizes) == len("".join(texts).encode())


def test_padded_evaluation_yields_each_document(corpus, texts):
    batches, sizes = zip(*corpus.evaluation_batches(16, 7, padded=True), strict=True)
    assert np.concatenate(batches).tolist() == [pad_document(text, 16) for text in texts]
    assert sum(sizes) == sum(len(text.encode()[1:15]) for text in texts)


@packed_and_padded
@pytest.mark.parametrize("limit", [1, 15, 100])
def test_evaluation_limit_is_exact_for_any_batch_size(corpus, padded, limit):
    totals = set()
    for rows in (1, 3, 64):
        batches, sizes = zip(*corpus.evaluation_batches(16, rows, padded=padded, max_tokens=limit), strict=True)
        assert (np.concatenate(batches)[:, 1:] != PADDING).sum() == limit
        totals.add(sum(sizes))
    assert len(totals) == 1


@pytest.mark.parametrize("size", [0, 1, 2, 3, 63, 64, 65, 1000, 4097])
def test_permutation_is_bijective(size):
    assert sorted(make_permutation(size, 0, 0)) == list(range(size))


def test_huge_permutation_is_uniform_and_computed_lazily():
    indices = shuffle_indices(np.arange(10_000), 10**13, 0, 0)
    assert len(set(indices)) == 10_000
    assert np.histogram(indices, 10, (0, 10**13))[0].min() > 900
    assert abs(np.corrcoef(indices[:-1], indices[1:])[0, 1]) < 0.04
