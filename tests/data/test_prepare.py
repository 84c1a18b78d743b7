import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer, GPT2Config, PreTrainedTokenizerFast

from ds_lowrank.data import DataSpec, encoder, load_tokenizer, open_corpus, prepare_corpus
from ds_lowrank.errors import UserError
from tests.data.support import decode_documents, make_documents, open_sources, write_file


@pytest.fixture
def texts():
    return make_documents(300)


@pytest.fixture
def source(texts):
    return write_file("a.jsonl", texts)


@pytest.fixture
def prepared(source):
    prepare_corpus(DataSpec((source,)), Path("prepared"), train_tokenizer_size=280)
    return Path("prepared")


def get_predicted_tokens(corpus):
    batches, sizes = zip(*corpus.evaluation_batches(9, 5), strict=True)
    ids = np.concatenate(batches)[:, 1:]
    return ids[ids >= 0].tolist(), sum(sizes)


def test_byte_tokenizer_round_trips_through_transformers():
    text = "".join(map(chr, range(0x800))) + " 漢 🙂 it 's . <|endoftext|>"
    load_tokenizer("bytes").save_pretrained("saved")
    tokenizer = AutoTokenizer.from_pretrained("saved")
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.is_fast) == (257, 256, True)
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def save_unigram(directory, **special):
    tokens = [(token, -1.0) for token in ["▁", "▁a", "é", *"a</s>"]]
    backend = Tokenizer(models.Unigram([("<unk>", 0.0), ("</s>", 0.0), *tokens], unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.enable_truncation(3)
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(directory)


@pytest.mark.parametrize("name", ["bytes", "prepared", "unigram", "python"])
def test_special_token_text_stays_literal_and_bytes_are_counted(name, prepared):
    save_unigram("unigram", eos_token="</s>")
    ByT5Tokenizer().save_pretrained("python")
    texts = ["a </s> aé", "é a" if name == "unigram" else "<|endoftext|> 漢字 ü"]
    corpus = open_sources(write_file("b.jsonl", texts), tokenizer=name)
    ids, size = get_predicted_tokens(corpus)
    assert ids.count(corpus.tokenizer.eos_token_id) == 2
    assert size == len("".join(texts).encode())


def test_unusable_tokenizers_are_rejected(source):
    save_unigram("endless")
    GPT2Config().save_pretrained("model")
    causes = {"endless": "no end-of-text", "model": "tokenizer", "./a/b": "Cannot load", source: "is a file"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            open_sources(source, tokenizer=name)


def test_tokenizer_remote_code_is_not_executed():
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write_file("own/tokenizer_config.json", json.dumps(config))
    write_file("own/own.py", "open('ran', 'w')")
    with pytest.raises(UserError, match="Cannot load the tokenizer"):
        load_tokenizer("own")
    assert not Path("ran").exists()


def test_prepare_matches_tokenizer_output(source, texts, monkeypatch):
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 2000)
    spec, calls = DataSpec((source,)), []
    summary = prepare_corpus(spec, Path("out"), train_tokenizer_size=280, progress=lambda *call: calls.append(call))
    shutil.move("out", "moved")
    tokenizer = AutoTokenizer.from_pretrained("moved")
    expected = [id_ for ids in tokenizer(texts).input_ids for id_ in (*ids, tokenizer.eos_token_id)]
    size = len("".join(texts).encode())
    assert summary == {"documents": 300, "tokens": len(expected), "bytes": size, "vocab_size": 280}
    assert np.memmap("moved/tokens.bin", "<u2").tolist() == expected
    assert get_predicted_tokens(open_sources("moved")) == (expected, size)
    assert open_sources("moved").fingerprint == open_sources(source, tokenizer="moved").fingerprint
    assert open_sources("moved").fingerprint != open_sources(source).fingerprint
    assert len(calls) > 5
    assert calls == sorted(calls)
    assert calls[-1] == (Path(source).stat().st_size,) * 2


def test_prepare_reads_hub_dataset(source, texts, hub):
    hub["owner/set", None] = {"train": [source, source]}
    prepare_corpus(DataSpec(("owner/set",)), Path("out"))
    assert decode_documents(open_sources("out")) == texts * 2


def test_large_vocabulary_uses_uint32():
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(66_000)}, unk_token="w1"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0").save_pretrained("wide")
    corpus = open_sources(write_file("a.txt", "w65999"), tokenizer="wide")
    assert corpus.training_rows(2, 0).take(1).tolist() == [[65_999, 0]]


def test_failed_prepare_leaves_no_files(source, prepared):
    invalid = write_file("b.jsonl", '{"text": "a"}\n{')
    before = sorted(Path().rglob("*"))
    for spec, output, size, cause in [
        (DataSpec((source,)), prepared, None, "already exists"),
        (DataSpec((source, invalid)), "out", None, "line 2"),
        (DataSpec((invalid,)), "out", 300, "line 2"),
        (DataSpec((source,)), "out", 256, "from 257"),
        (DataSpec((source,), "bytes"), "out", 300, "not both"),
        (DataSpec(("prepared",)), "out", None, "already tokenized"),
    ]:
        with pytest.raises(UserError, match=cause):
            prepare_corpus(spec, Path(output), train_tokenizer_size=size)
    assert sorted(Path().rglob("*")) == before


def test_prepared_directory_requires_its_tokenizer(source, prepared):
    assert open_sources(prepared, source).token_count == 2 * open_sources(prepared, tokenizer="prepared").token_count
    with pytest.raises(UserError, match="another tokenizer"):
        open_sources(prepared, tokenizer="bytes")
    with pytest.raises(UserError, match="mixed with a stream"):
        open_sources(prepared, source, stream=True)


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("tokens.bin", lambda content: content[:-2], "wrong size"),
        ("tokens.bin", lambda content: b"\0\0" + content[2:], "checksum"),
        ("prepared.json", lambda content: content.replace(b'version": 1', b'version": 2'), "format version 2"),
        ("prepared.json", lambda content: content.replace(b'"tokens"', b'"t"'), "corrupt"),
        ("tokenizer.json", lambda content: content[:99], "Cannot load the tokenizer"),
    ],
)
def test_corrupt_prepared_directory_is_rejected(name, corrupt, cause, prepared):
    (prepared / name).write_bytes(corrupt((prepared / name).read_bytes()))
    with pytest.raises(UserError, match=cause):
        open_sources(prepared)


def test_large_prepared_file_is_verified_once(prepared, monkeypatch):
    monkeypatch.setattr("ds_lowrank.data.prepared.MAX_ALWAYS_CHECKED_BYTES", 100)
    expected = open_sources(prepared).token_count
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert open_sources(prepared).token_count == expected
    monkeypatch.setenv("DS_LOWRANK_CACHE", "prepared/tokens.bin/unwritable")
    assert open_sources(prepared).token_count == expected
    monkeypatch.setenv("DS_LOWRANK_CACHE", ".cache")
    tokens = prepared / "tokens.bin"
    tokens.write_bytes(tokens.read_bytes()[:1000].ljust(tokens.stat().st_size, b"\0"))
    with pytest.raises(UserError, match="checksum"):
        open_sources(prepared)


def test_cache_is_built_once_by_concurrent_callers(source):
    def is_tokenized(_):
        calls = []
        open_corpus(DataSpec((source,)), progress=lambda *call: calls.append(call))
        return bool(calls)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(is_tokenized, range(4))) == 1


def test_cache_is_invalidated_by_column_and_content():
    path = Path(write_file("a.csv", "text,body\nold,other"))
    assert decode_documents(open_sources(path)) == ["old"]
    assert decode_documents(open_sources(path, text_column="body")) == ["other"]
    status = path.stat()
    write_file("a.csv", "text,body\nnew,other")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert decode_documents(open_sources(path)) == ["new"]


def test_corrupt_cache_is_rebuilt(source):
    expected = open_sources(source).training_rows(8, 0, padded=True)
    rows = expected.take(9)
    expected.close()
    entries = list(Path(".cache").glob("*/*.bin"))
    assert len(entries) == 2
    for path in entries:
        os.truncate(path, 16)
    assert np.array_equal(open_sources(source).training_rows(8, 0, padded=True).take(9), rows)


def test_unwritable_cache_error_names_variable(source, monkeypatch):
    monkeypatch.setenv("DS_LOWRANK_CACHE", f"{source}/cache")
    with pytest.raises(UserError, match="DS_LOWRANK_CACHE"):
        open_sources(source)
