"""Splits plain text into documents, and a long document into chunks so that memory use is bounded."""

import re
from collections.abc import Iterable, Iterator

CHUNK_CHARACTERS = 1 << 16
SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")
# Token boundaries: before the space between two words or, in a script without spaces, after a line.
_SPLIT_PATTERNS = (re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])"), re.compile(r"(?<=\S\n)(?=\S)"))


class TextChunk(str):
    """A substring of a document that is too long to keep in memory."""

    previous_character: str  # empty for the first chunk
    is_last: bool

    def __new__(cls, text: str, previous_character: str, is_last: bool) -> "TextChunk":
        chunk = super().__new__(cls, text)
        chunk.previous_character, chunk.is_last = previous_character, is_last
        return chunk


def is_document_start(text: str) -> bool:
    return not (isinstance(text, TextChunk) and text.previous_character)


def is_document_end(text: str) -> bool:
    return not isinstance(text, TextChunk) or text.is_last


def is_separator(line: str) -> bool:
    return line.strip() in SEPARATORS


def split_documents(lines: Iterable[str]) -> Iterator[str]:
    """Yield the text between separator lines, without leading and trailing blank lines. `lines` may be partial."""
    buffer: list[str] = []
    size, previous, at_line_start = 0, "", True

    def finish_document() -> str:
        text = "".join(buffer)
        if (blank_start := text.find("\n", len(text.rstrip()))) >= 0:
            text = text[:blank_start]
        return TextChunk(text, previous, is_last=True) if previous else text

    for line in lines:
        if at_line_start and is_separator(line):
            yield finish_document()
            buffer, size, previous = [], 0, ""
        elif buffer or not line.isspace():
            buffer.append(line)
            size += len(line)
        at_line_start = line.endswith("\n")
        while size > 2 * CHUNK_CHARACTERS:
            text = "".join(buffer)
            matches = (pattern.search(text, CHUNK_CHARACTERS) for pattern in _SPLIT_PATTERNS)
            split_index = next((match.start() for match in matches if match), CHUNK_CHARACTERS)
            yield TextChunk(text[:split_index], previous, is_last=False)
            buffer, previous = [text[split_index:]], text[split_index - 1]
            size -= split_index
    yield finish_document()


def join_chunks(texts: Iterable[str], min_characters: int) -> Iterator[str]:
    """Yield one string per document: its chunks concatenated until it ends or has at least `min_characters`."""
    document: str | None = None
    for text in texts:
        if is_document_start(text):
            document = ""
        if document is not None:
            document += str(text)  # a plain str, not a TextChunk
            if is_document_end(text) or len(document) >= min_characters:
                yield document
                document = None
