import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pytest
import zstandard
from pyarrow import ipc, parquet

from ds_lowrank.data import formats
from ds_lowrank.errors import UserError
from tests.data.support import decode_documents, open_sources, write_file

TEXTS = ["NA", "007", "2024-01-02", 'a, "b"; c', " café\u2028🙂 ", "null"]
JSON_LINES = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def format_table(delimiter=",", header=("id", "text"), texts=TEXTS):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(texts)])
    return buffer.getvalue()


def serialize_table(new_writer):
    content, buffer = pa.table({"id": range(len(TEXTS) + 1), "text": [*TEXTS, None]}), io.BytesIO()
    with new_writer(buffer, content.schema) as writer:
        writer.write_table(content)
    return buffer.getvalue()


PLAIN = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "array.json": json.dumps([{"Text": text} for text in TEXTS], indent=1),
    "strings.json": json.dumps(TEXTS),
    "a.csv": format_table(),
    "semicolons.csv": format_table(";"),
    "a.tsv": format_table("\t"),
}
BINARY = {
    "a.parquet": serialize_table(parquet.ParquetWriter),
    "file.arrow": serialize_table(ipc.new_file),
    "stream.arrow": serialize_table(ipc.new_stream),
}
VARIANTS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "no last newline": lambda text: text.rstrip("\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", PLAIN)
def test_text_formats_accept_bom_newline_variants_and_blank_lines(name, variant):
    assert decode_documents(open_sources(write_file(name, VARIANTS[variant](PLAIN[name])), whole_files=False)) == TEXTS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", [*BINARY, "a.csv"])
def test_paths_may_contain_special_characters(name, stream):
    path = write_file(f"données [v2] *::x/{name.upper()}", (PLAIN | BINARY)[name])
    assert decode_documents(open_sources(path, stream=stream)) == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_completely_or_rejected(suffix):
    compressed = COMPRESSORS[suffix](JSON_LINES.encode())
    assert decode_documents(open_sources(write_file(f"two.jsonl.{suffix.upper()}", compressed * 2))) == TEXTS * 2
    for stream in (False, True):
        with pytest.raises(UserError, match=r"Cannot read .*cut\.jsonl"):
            open_sources(write_file(f"cut.jsonl.{suffix}", compressed + compressed[:-5]), stream=stream)


@pytest.mark.parametrize(
    "content",
    [
        format_table(header=("ID", "Text ")),
        "sep=;\n" + format_table(";"),
        ",\n" + format_table() + ",\n,,\n",
        format_table(texts=TEXTS[:3]) + format_table(texts=TEXTS[3:]),
        format_table().replace("\n", ",\n"),
        "text\n" + "\n".join(TEXTS),
        "\n".join(["text", *TEXTS[:3], "text", *TEXTS[3:]]),
        "\ufeff" + format_table(texts=TEXTS[:3]) + "\ufeff" + format_table(texts=TEXTS[3:]),
    ],
)
def test_csv_accepts_spreadsheet_variants(content):
    assert decode_documents(open_sources(write_file("a.csv", content))) == TEXTS


def test_tsv_accepts_quotes_and_line_breaks():
    path = write_file("a.tsv", 'id\ttext\n1\t"one\ntwo"\n2\t5" of rain\n3\t6" of snow\n')
    assert decode_documents(open_sources(path)) == ["one\ntwo", '5" of rain', '6" of snow']


def test_csv_accepts_spaces_after_delimiters():
    path = write_file("a.csv", 'id, text\n1, one\n2, " two, three"')
    assert decode_documents(open_sources(path)) == ["one", " two, three"]


@pytest.mark.parametrize("seed", range(8))
def test_csv_round_trips_random_text(seed):
    generator = random.Random(seed)
    texts = ["".join(generator.choices(',;"\t|\n é0', k=generator.randrange(9))) + "x" for _ in range(50)]
    content = format_table(",;\t|"[seed % 4], ("a;b, c", "body"), texts)
    assert decode_documents(open_sources(write_file("a.csv", content), text_column="body")) == texts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "no text in"),
        ("a.csv", "id,text\n", "no text in"),
        ("a.jsonl", '{"text": null}\n{"text": " "}', "no text in"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cafe".encode("utf-16"), "not UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not a valid JSON value"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "row 2.*columns are 'body'.*--text-column"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "2 columns are named"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "2 columns are named"),
        ("a.jsonl", '{"text": 7}', "row 1 contains 7, not text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: 3 fields"),
        ("a.csv", "text,id\na\nb,1\n", "line 2: 1 fields"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "must be quoted"),
        ("a.csv", "id;body\n1;a\n", "columns are 'id', 'body'"),
        ("a.tsv", 'id\ttext\n1\t"Go, he said\n2\tb\n3\tno more"\n4\td\n', "lines 2 to 4 may be one quoted row"),
        ("a.tsv", 'text\n"Go, he said\nb\nno more"\nd\n', "lines 2 to 4 may be one quoted row"),
        ("a.parquet", BINARY["a.parquet"][:-9], "Cannot read"),
        ("a.arrow", BINARY["stream.arrow"][:-30], "Cannot read"),
        ("a.txt.gz", "plain", "gzip"),
        ("a.xlsx", "PK", "Cannot infer the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_names_path_and_cause(name, content, cause, stream):
    with pytest.raises(UserError, match=cause) as caught:
        open_sources(write_file(name, content), stream=stream)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("limit", "name"), [("MAX_LINE_CHARACTERS", "a.jsonl"), ("MAX_ARRAY_CHARACTERS", "array.json")]
)
def test_size_limits_are_enforced(limit, name, monkeypatch):
    monkeypatch.setattr(formats, limit, 20)
    with pytest.raises(UserError, match=r"limit.* 20 characters"):
        open_sources(write_file(name, PLAIN[name]))
