import json
import random
from contextlib import closing
from pathlib import Path

import numpy as np

from ds_lowrank.data import DataSpec, open_corpus


def write_file(name, content):
    """Write bytes, text, or a list of documents as JSON Lines, in the working directory. Return the absolute path."""
    if isinstance(content, list):
        content = "".join(json.dumps({"text": text}) + "\n" for text in content)
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def make_documents(count, seed=0):
    """Return distinct documents of varying length, with characters of one to four bytes."""
    generator = random.Random(seed)
    words = ["the", "rank", "low", "café", "漢字", "🙂", "stream\n"]
    return [f"{n:04} " + " ".join(generator.choices(words, k=generator.randrange(12))) for n in range(count)]


def open_sources(*sources, **options):
    return open_corpus(DataSpec(tuple(map(str, sources)), **options))


def decode_documents(corpus):
    """Return the documents of `corpus`, decoded from the tokens that evaluation predicts."""
    ids = np.concatenate([batch[:, 1:].ravel() for batch, _ in corpus.evaluation_batches(64, 100)])
    return corpus.tokenizer.decode(ids[ids >= 0]).split(corpus.tokenizer.eos_token)[:-1]


def read_sequences(corpus, count, padded=False, seed=0):
    with closing(corpus.training_rows(16, seed, padded=padded)) as reader:
        return reader.take(count)
