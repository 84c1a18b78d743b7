"""Time and peak memory of `prepare` at several corpus sizes, beside the bare tokenizer, and the loader's CPU time.

python benchmarks/prepare.py CORPUS --megabytes 100 1000

CORPUS is any source of text, and is repeated up to each size. Each measurement has a process of its own.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

from ds_lowrank.data import DataSpec, SequenceReader, load_tokenizer, open_corpus, prepare_corpus
from ds_lowrank.data.encoder import iter_batches
from ds_lowrank.data.reader_process import open_training_reader
from ds_lowrank.data.sources import find_sources
from ds_lowrank.data.streamed import StreamedCorpus


def iter_repeated(source: str, megabytes: int) -> Iterator[str]:
    shards = find_sources(DataSpec((source,)), evaluation=False).shards
    remaining_bytes = megabytes * 10**6
    for document in cycle(document for shard in shards for document in shard.iter_documents()):
        yield document
        if (remaining_bytes := remaining_bytes - len(document.encode())) <= 0:
            return


def measure_tokenizer(source: str, megabytes: int, tokenizer: str) -> str:
    backend = load_tokenizer(tokenizer).backend_tokenizer
    batches = list(iter_batches(iter_repeated(source, megabytes)))
    start_time = time.perf_counter()
    for batch in batches:
        backend.encode_batch(batch, add_special_tokens=False)
    return f"{megabytes / (time.perf_counter() - start_time):.2f} MB/s"


def measure_prepare(spec: DataSpec, output: Path) -> str:
    load_tokenizer(str(spec.tokenizer))  # excludes the imports from the timing
    start_time = time.perf_counter()
    summary = prepare_corpus(spec, output)
    throughput = summary["bytes"] / 1e6 / (time.perf_counter() - start_time)
    return f"{throughput:.2f} MB/s, peak RSS {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"


def measure_loading(spec: DataSpec, open_reader: Callable[..., SequenceReader], batch_count: int = 80) -> str:
    """The CPU time of all threads of this process, and of no subprocess, to read batches of 512 × 256 tokens."""
    with closing(open_reader(open_corpus(spec), 256, seed=0)) as reader:
        token_count = reader.take(512).size * batch_count
        start_time = time.process_time()
        for _ in range(batch_count):
            reader.take(512)
            reader.state_dict()
        return f"{(time.process_time() - start_time) / token_count * 1e9:.1f} ns of CPU time per token"


def print_measurement(label: str, measure: Callable[..., str], *arguments: object) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        print(f"{label}: {process.submit(measure, *arguments).result()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    options = parser.parse_args()
    smallest = min(options.megabytes)
    print_measurement(f"encode_batch, {smallest} MB", measure_tokenizer, options.corpus, smallest, options.tokenizer)
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            text, output = Path(scratch, "corpus.jsonl"), Path(scratch, "prepared")
            with text.open("w") as file:
                file.writelines(json.dumps({"text": line}) + "\n" for line in iter_repeated(options.corpus, megabytes))
            print_measurement(
                f"prepare, {megabytes} MB", measure_prepare, DataSpec((str(text),), options.tokenizer), output
            )
            if megabytes == smallest:
                streamed = DataSpec((str(text),), options.tokenizer, stream=True)
                print_measurement("prepared", measure_loading, DataSpec((str(output),)), open_training_reader)
                print_measurement("streamed in a subprocess", measure_loading, streamed, open_training_reader)
                print_measurement("streamed in this process", measure_loading, streamed, StreamedCorpus.training_rows)


if __name__ == "__main__":
    main()
