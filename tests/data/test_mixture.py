import json
import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ds_lowrank.data import PADDING, DataSpec, open_with_validation, prepare_corpus, streamed
from ds_lowrank.data.formats import TextFile
from ds_lowrank.errors import RunError, UserError
from tests.data.support import open_sources, read_sequences, write_file
from tests.training.support import call_train, load_metrics, run_train, stop_after_step

NAMES = ("tokens", "b.jsonl", "owner/set")
ALPHABETS = (b"abcdefgh", b"ABCDEFGH", b"01234567")
packed_and_padded = pytest.mark.parametrize("padded", [False, True])


@pytest.fixture(autouse=True)
def sources(hub, monkeypatch):
    """A prepared, a local and a hub source, with disjoint alphabets and different document lengths."""
    monkeypatch.setattr(streamed, "WINDOW_CHARACTERS", 2000)
    generator = random.Random(0)
    for name, letters, max_length in zip("abc", ALPHABETS, (40, 6, 20), strict=True):
        texts = [bytes(generator.choices(letters, k=generator.randint(2, max_length))).decode() for _ in range(300)]
        write_file(f"{name}.jsonl", texts)
    prepare_corpus(DataSpec(("a.jsonl",)), Path("tokens"))
    hub["owner/set", None] = {"train": [str(Path("c.jsonl").resolve())]}


def get_source_indices(batch):
    return np.argmax([np.isin(batch, list(letters)).any(1) for letters in ALPHABETS], 0)


def compute_fractions(batch):
    return np.bincount(get_source_indices(batch), (batch != PADDING).sum(1), 3) / (batch != PADDING).sum()


@packed_and_padded
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("weights", [(70, 20, 10), (0.02, 0.9, 0.08)], ids=str)
def test_mixture_preserves_source_order_and_token_fractions(weights, stream, padded):
    batch = read_sequences(open_sources(*NAMES, weights=weights, stream=stream), 1500, padded)
    expected = pytest.approx(np.divide(weights, sum(weights)), abs=0.005)
    for start in (0, 137, 500):
        assert compute_fractions(batch[start : start + 1000]) == expected
    for index, name in enumerate(NAMES):
        actual = batch[get_source_indices(batch) == index]
        assert np.array_equal(actual, read_sequences(open_sources(name, stream=stream), len(actual), padded))


@packed_and_padded
def test_mixture_is_independent_of_batch_sizes_and_resumes(padded):
    corpus, generator = open_sources(*NAMES, weights=(5, 3, 2)), random.Random(0)
    with closing(corpus.training_rows(16, 0, padded=padded)) as uninterrupted:
        state = json.dumps(uninterrupted.state_dict())
        for _ in range(15):
            count = generator.choice([1, 32, 77, 200])
            with closing(corpus.training_rows(16, 0, padded=padded)) as resumed:
                resumed.load_state_dict(json.loads(state))
                batch = np.concatenate([resumed.take(count // 3), resumed.take(count - count // 3)])
                assert np.array_equal(batch, uninterrupted.take(count))
                assert resumed.epochs == uninterrupted.epochs
                state = json.dumps(resumed.state_dict())
    assert not np.array_equal(read_sequences(corpus, 50, padded), read_sequences(corpus, 50, padded, seed=1))


def test_mixture_counts_epochs_per_source(monkeypatch):
    monkeypatch.setattr(streamed, "WINDOW_CHARACTERS", 1 << 20)
    with closing(open_sources(*NAMES, weights=(1, 1, 1)).training_rows(16, 0, padded=True)) as reader:
        taken = np.bincount(get_source_indices(reader.take(1000)))
        assert reader.epochs == pytest.approx(dict(zip(NAMES, taken / 300, strict=True)))


def test_new_weights_apply_from_resume_position():
    before, after = (open_sources(*NAMES, weights=weights).training_rows(16, 0) for weights in ((8, 1, 1), (1, 1, 2)))
    with closing(before), closing(after):
        early = before.take(200)
        after.load_state_dict(before.state_dict())
        late = after.take(100)
    assert compute_fractions(late) == pytest.approx([0.25, 0.25, 0.5])
    batch = np.concatenate([early, late])
    assert np.array_equal(batch[get_source_indices(batch) == 0], read_sequences(open_sources("tokens"), 185))


def test_source_failure_loses_no_sequence(monkeypatch):
    corpus = open_sources("tokens", "b.jsonl", weights=(1, 1), stream=True)
    expected = read_sequences(corpus, 2000)
    with closing(corpus.training_rows(16, 0)) as reader:
        reader.take(10)
        with monkeypatch.context() as patch:
            patch.setattr(TextFile, "iter_documents", None)
            with pytest.raises(RunError, match=r"b\.jsonl"):
                reader.take(1990)
        assert np.array_equal(reader.take(1990), expected[10:])


@pytest.mark.parametrize(
    ("data", "weights", "validation", "cause"),
    [
        ("a.jsonl b.jsonl", (1,), "", "--weights has 1 and --data has 2"),
        *(("a.jsonl b.jsonl", (1, bad), "", "finite numbers above 0") for bad in (0, -1, np.nan, np.inf)),
        ("*.jsonl b.jsonl", (1, 1), "", r"both contain .*b\.jsonl"),
        ("a.jsonl b.jsonl", (1, 1), "tokens", r"contains all of --data a\.jsonl"),
        ("a.jsonl tiny.txt", (1, 1), "", r"--data tiny\.txt: .* too few"),
    ],
)
def test_invalid_mixtures_are_rejected(data, weights, validation, cause):
    write_file("tiny.txt", "abc")
    with pytest.raises(UserError, match=cause):
        spec = DataSpec(tuple(data.split()), weights=weights)
        read_sequences(open_with_validation(spec, tuple(validation.split()))[0], 1)


def test_mixture_run_logs_sources_and_resumes_exactly(rank_pool, tmp_path):
    data = (str(tmp_path / "tokens"), str(tmp_path / "b.jsonl"))
    held_out = (write_file("one.txt", "abc " * 99), write_file("two.txt", "ABC " * 99))
    settings = {"data": data, "weights": (3, 1), "stream": True, "eval_data": held_out, "eval_tokens": 200}
    assert "75.0% of the tokens" in rank_pool(2).run(run_train, tmp_path / "uninterrupted", **settings)
    rank_pool(2).run(stop_after_step, 3, tmp_path / "resumed", **settings)
    rank_pool(2).run(run_train, tmp_path / "resumed", **settings)
    expected, actual = (
        [(step["loss"], step["epochs"], step.get("validation")) for step in load_metrics(tmp_path / name)]
        for name in ("uninterrupted", "resumed")
    )
    assert actual == expected
    _, epochs, validation = expected[-1]
    assert epochs[data[0]] == pytest.approx(18 * 16 / (Path("tokens/tokens.bin").stat().st_size / 2), rel=0.01)
    assert {name: result["tokens"] for name, result in validation["sources"].items()} == dict.fromkeys(held_out, 100)


def test_higher_loss_after_weight_change_is_not_divergence(rank_pool, tmp_path):
    data, run = (write_file("easy.txt", "ab" * 999), str(tmp_path / "a.jsonl")), tmp_path / "run"
    rank_pool(1).run(run_train, run, data=data, weights=(999, 1), steps=40, lr=0.02)
    assert "Finished" in str(rank_pool(1).run(call_train, run, weights=(1, 999), steps=46))
    losses = [step["loss"] for step in load_metrics(run)]
    assert min(losses[40:]) > losses[39] + 2
    assert "Raise --steps" in str(rank_pool(1).run(call_train, run))
