"""Turns text and token sources into training and evaluation sequences. Independent of the process group."""

from ds_lowrank.data.corpus import Corpus, SequenceReader, check_vocabulary
from ds_lowrank.data.loading import load_corpus_tokenizer, open_corpus, open_validation, open_with_validation
from ds_lowrank.data.prepared import prepare_corpus
from ds_lowrank.data.reader_process import open_training_reader
from ds_lowrank.data.spec import PADDING, DataSpec
from ds_lowrank.data.tokenizer import load_tokenizer
from ds_lowrank.data.validation import ValidationSet

__all__ = [
    "PADDING",
    "Corpus",
    "DataSpec",
    "SequenceReader",
    "ValidationSet",
    "check_vocabulary",
    "load_corpus_tokenizer",
    "load_tokenizer",
    "open_corpus",
    "open_training_reader",
    "open_validation",
    "open_with_validation",
    "prepare_corpus",
]
