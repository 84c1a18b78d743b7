"""A resumed run of release 0.2.0 must read the same sequences. DIGESTS were computed by that release."""

import hashlib
import json
import struct
from contextlib import closing

import numpy as np
import pytest

from ds_lowrank.data import DataSpec, open_with_validation, plain_text
from tests.data.support import write_file

STORIES = "".join(f"Story {n} begins.\nIt ends.\n<|endoftext|>\n" for n in range(20))
FILES = {
    "stories.txt": STORIES,
    "copy.txt": STORIES,
    "set/train.txt": "To train on.\n" * 9,
    "set/test.txt": "To test on.\n" * 9,
    "lone.csv": "text\none\ntext\ntwo\n" * 9,
    "stray.tsv": 'id\ttext\n1\t"Go\n2\tb\n3\tno more"\n4\tthe last row\n',
    "indexed.bin": np.arange(200, dtype="<u2").tobytes(),
    "indexed.idx": b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, 200, 0, 0, 1),
    "padded.bin": np.array([1, 2, 256, 256, 256] * 20, "<u2").tobytes(),
}
CASES = {
    "separators": ("stories.txt", "", {}),
    "whole": ("stories.txt", "", {"whole_files": True}),
    "splits": ("set", "", {"split": "nonsense"}),
    "twice": ("set/train.txt set", "", {}),
    "copy": ("stories.txt set/train.txt set/test.txt", "copy.txt set/test.txt", {}),
    "tables": ("lone.csv stray.tsv", "", {}),
    "tokens": ("indexed.bin padded.bin", "", {"token_dtype": "uint16"}),
}
DIGESTS = {
    "separators": "f01f84b4649701e0",
    "whole": "35e82dfc237d67db",
    "splits": "434f0d122f664fbf",
    "twice": "3e63eb23d0df685d",
    "copy": "4e4b906ee82b4f52",
    "tables": "f207bd85eda94a24",
    "tokens": "a3b8de17084d9114",
}


def hash_reader_output(case, **settings):
    """A digest of the fingerprint, the sequences and the state, cached and streamed, packed and padded."""
    data, validation, options = CASES[case]
    outputs = []
    for stream in (False, True):
        spec = DataSpec(tuple(data.split()), stream=stream, **settings | options)
        corpus, _ = open_with_validation(spec, tuple(validation.split()))
        for padded in (False, True):
            with closing(corpus.training_rows(8, 3, padded=padded)) as reader:
                outputs.append([corpus.fingerprint, reader.take(150).tolist(), reader.state_dict()])
    return hashlib.sha256(json.dumps(outputs).encode()).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_reading_version_1_matches_release_0_2_0(case, monkeypatch):
    monkeypatch.setattr(plain_text, "CHUNK_CHARACTERS", 20)
    for name, content in FILES.items():
        write_file(name, content)
    assert hash_reader_output(case, whole_files=False, reading_version=1) == DIGESTS[case]
