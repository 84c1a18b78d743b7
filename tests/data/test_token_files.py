import os
import struct
from pathlib import Path

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from ds_lowrank.errors import RunError, UserError
from tests.data.support import decode_documents, open_sources, write_file


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_raw_and_npy_token_files_are_read(dtype):
    ids = np.array([*b"one", 256, *b"two", 256] * 20, dtype)
    ids[:13].tofile("a.npy")
    ids[:0].tofile("b.npy")
    ids[13:].tofile("c.BIN")
    np.save("header.npy", ids.astype(np.int64))
    for corpus in (open_sources("a.npy", "b.npy", "c.BIN", token_dtype=dtype), open_sources("header.npy")):
        assert corpus.token_count == len(ids)
        assert decode_documents(corpus) == ["one", "two"] * 20
        batch = corpus.training_rows(5, 0, padded=True).take(40)
        assert sorted(batch.tolist()) == [[*b"one", 256, -100]] * 20 + [[*b"two", 256, -100]] * 20


@pytest.mark.parametrize(
    ("save", "dtype", "cause"),
    [
        (np.arange(99, dtype="<u2").tofile, None, "--token-dtype uint16 or uint32"),
        (np.arange(99, dtype="<u2").tofile, "uint32", "ends in a partial uint32 token"),
        (np.arange(98, dtype="<u2").tofile, "uint32", "outside the tokenizer's vocabulary"),
        (np.arange(99, dtype="<u4").tofile, "uint16", "looks like uint32"),
        (np.arange(258, dtype="<u2").tofile, "uint16", "token id 257"),
        (np.arange(0).tofile, "uint16", "empty"),
        (lambda path: np.save(path, np.arange(-1, 9)), None, "token id -1"),
        (lambda path: np.save(path, np.ones(9)), None, "must be integers"),
        (lambda path: np.save(path, np.array([{}])), None, "Cannot read"),
        (lambda path: np.save(path, np.ones(9, "<u4")), "uint16", "header says uint32"),
    ],
)
def test_invalid_token_files_are_rejected(save, dtype, cause):
    save("a.npy")
    with pytest.raises(UserError, match=cause):
        open_sources("a.npy", token_dtype=dtype)


def test_token_file_is_validated_on_every_read():
    np.ones(64, "<u2").tofile("a.npy")
    corpus = open_sources("a.npy", token_dtype="uint16")
    np.full(64, 999, "<u2").tofile("a.npy")
    with pytest.raises(UserError, match="token id 999"):
        corpus.training_rows(8, 0).take(1)
    os.truncate("a.npy", 2)
    with pytest.raises(RunError, match=r"a\.npy was removed or truncated"):
        corpus.training_rows(8, 0).take(1)


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llmc_header_is_parsed(magic, version, dtype):
    ids = np.array([*b"one", 256, *b"two", 256] * 20, dtype)
    content = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + ids.tobytes()
    path = write_file("a.bin", content)
    for token_dtype in (None, ids.dtype.name):
        assert decode_documents(open_sources(path, token_dtype=token_dtype)) == ["one", "two"] * 20
    with pytest.raises(UserError, match="header or index says 160"):
        open_sources(write_file("a.bin", content[:-4]))


def save_as_megatron(documents, dtype, code):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    Path("set").mkdir(exist_ok=True)
    np.concatenate(sequences).tofile("set/wiki.v1_text_document.bin")
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences[:-1])])
    Path("set/wiki.v1_text_document.idx").write_bytes(
        b"MMIDIDX\0\0"
        + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
        + np.array([*map(len, sequences)], "<i4").tobytes()
        + offsets.astype("<i8").tobytes()
        + np.cumsum([0, *map(len, documents)]).astype("<i8").tobytes()
    )


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
@pytest.mark.parametrize("end", [[], [256]], ids=["bare", "append-eod"])
def test_megatron_index_defines_dtype_and_documents(dtype, code, end, monkeypatch):
    monkeypatch.setattr("ds_lowrank.data.token_file.BLOCK_DOCUMENTS", 4)
    save_as_megatron([[[*b"one, "], [*b"two", *end]], [], [[*b"three", *end]]] * 5, dtype, code)
    for source in ("set", "set/*", *(f"set/wiki.v1_text_document{suffix}" for suffix in ("", ".bin", ".idx"))):
        assert decode_documents(open_sources(source)) == ["one, two", "three"] * 5
    os.truncate("set/wiki.v1_text_document.bin", 8)
    with pytest.raises(UserError, match="header or index says"):
        open_sources("set")
    for size, cause in ((40, "truncated"), (3, "not Megatron's index")):
        os.truncate("set/wiki.v1_text_document.idx", size)
        with pytest.raises(UserError, match=cause):
            open_sources("set")


@pytest.mark.parametrize(
    ("tokenizer", "end", "pad_id", "shape"),
    [("t5", 1, 0, (40, 8)), ("t5", 1, 0, (-1,)), ("bytes", 256, 256, (40, 8)), ("bytes", 256, 0, (40, 8))],
)
def test_padded_token_files_are_rejected(tokenizer, end, pad_id, shape):
    ByT5Tokenizer().save_pretrained("t5")
    batch = np.array([[*b"one", end, *[pad_id] * 4], [*b"another", end]] * 20)
    np.save("padded.npy", batch.reshape(shape))
    np.save("full.npy", batch[1::2])
    assert open_sources("full.npy", tokenizer=tokenizer).token_count == 160
    with pytest.raises(UserError, match=f"padded with the token id {pad_id}"):
        open_sources("padded.npy", tokenizer=tokenizer)
