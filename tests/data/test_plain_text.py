import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ds_lowrank.data import DataSpec, formats, load_tokenizer, plain_text, prepare_corpus, streamed
from ds_lowrank.data.shards import DemoShard
from tests.data.support import decode_documents, open_sources, write_file

BOOK = "\n".join(DemoShard("demo").texts)[:12_000].strip()
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(plain_text, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(formats, "MAX_LINE_CHARACTERS", 1000)
    monkeypatch.setattr(streamed, "WINDOW_CHARACTERS", 900)


@streamed_or_not
@pytest.mark.parametrize("seed", range(4))
def test_chunked_text_round_trips(seed, stream):
    generator = random.Random(seed)
    alphabets = ["ab \n", "漢字\n", "x", "a" + " " * 200, "é🙂 .\t\n\n"]
    texts = [f"<{''.join(generator.choices(letters, k=generator.randrange(3000)))}>" for letters in alphabets]
    for number, text in enumerate(texts):
        write_file(f"set/{number}.txt", f"\ufeff \n{text}\n \n".replace("\n", "\r\n"))
    assert decode_documents(open_sources("set", stream=stream)) == texts


@streamed_or_not
def test_separator_lines_split_documents(stream):
    text = f"<|endoftext|>\nA hen.\nA key.\n<|endoftext|>\n\n{BOOK}\n <|endoftext|> \n<|endoftext|>"
    assert decode_documents(open_sources(write_file("a.txt", text), stream=stream)) == ["A hen.\nA key.", BOOK]
    path = write_file("b.txt", "A hen.\nA key.\n<|endoftext|>\nA shed.")
    assert decode_documents(open_sources(path, stream=stream, whole_files=False)) == ["A hen.", "A key.", "A shed."]


@pytest.mark.parametrize("kind", ["byte-level", "metaspace", "prepended space"])
def test_chunked_encoding_matches_full_document(kind):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "byte-level" else pre_tokenizers.Metaspace()
    backend.train_from_iterator([BOOK], trainers.BpeTrainer(vocab_size=600, show_progress=False))
    if kind == "prepended space":  # as Llama 2's
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained("given")
    text = "\n".join(line for line in BOOK.splitlines() if line[:1].isalpha() and " " in line)
    summary = prepare_corpus(DataSpec((write_file("a.txt", text),), "given"), Path("out"))
    tokenizer = load_tokenizer("given")
    assert np.fromfile("out/tokens.bin", "<u2").tolist() == [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert (summary["documents"], summary["bytes"]) == (1, len(text.encode()))


@streamed_or_not
def test_padded_sequence_starts_at_document_not_chunk(stream):
    corpus = open_sources(write_file("a.txt", "ab " * 9000), stream=stream)
    expected = [[*(b"ab " * 100)[:299], 256]]
    assert [rows.tolist() for rows, _ in corpus.evaluation_batches(300, 9, padded=True)] == [expected]
    with closing(corpus.training_rows(300, 0, padded=True)) as reader:
        assert reader.take(3).tolist() == expected * 3


def test_stream_resumes_inside_document():
    corpus = open_sources(write_file("a.txt", BOOK), stream=True)
    with closing(corpus.training_rows(16, 0)) as first, closing(corpus.training_rows(16, 0)) as second:
        assert 256 not in first.take(300)
        second.load_state_dict(first.state_dict())
        assert np.array_equal(first.take(900), second.take(900))
