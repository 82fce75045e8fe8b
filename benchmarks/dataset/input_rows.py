"""Start-up and the cost of a step's rows, on a data set of any number of documents.

    python benchmarks/dataset/input_rows.py --folder=SCRATCH --documents=250000000

The data set is made up on first use. Its index is real in size and layout (20 bytes a document), and is
dropped from the page cache before it is opened. Its tokens are holes in sparse files, so they cost no disk
read: the figures for rows are the processor's work.
"""

import argparse
import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from input_pipeline.dataset import hash_index, prepared  # noqa: E402
from input_pipeline.dataset.training_data import open_training_data  # noqa: E402
from input_pipeline.readers.text_files import find_text_files  # noqa: E402
from input_pipeline.tokenizer.vocabulary import train_tokenizer  # noqa: E402

SHARD_DOCUMENTS, LENGTH = 25 * hash_index.BLOCK, 400


def make_up(folder: Path, documents: int) -> None:
    tokenizer = train_tokenizer([(find_text_files([str(ROOT / "configs" / "sample.txt")]), 1.0)], 2000)
    (folder / prepared.SHARDS).mkdir(parents=True)
    (folder / "tokenizer.model").write_bytes(tokenizer.model_bytes)
    shards = []
    with (folder / hash_index.TABLE).open("wb") as table, (folder / hash_index.FENCES).open("wb") as fences:
        for first in range(0, documents, SHARD_DOCUMENTS):
            numbers = np.arange(first, min(first + SHARD_DOCUMENTS, documents), dtype=np.uint64)
            entries = np.zeros(len(numbers), hash_index.ENTRY)
            entries["hash"], entries["length"] = numbers * (2**64 // documents), LENGTH
            entries["start"] = numbers * 2_654_435_761 % documents * LENGTH  # a prime scatters them
            table.write(entries.tobytes())
            fences.write(entries["hash"][:: hash_index.BLOCK].tobytes())
            shards.append(prepared.Shard(str(first), len(numbers), len(numbers) * LENGTH))
            with (folder / prepared.SHARDS / f"{first}.tokens").open("wb") as tokens:
                tokens.truncate(2 * shards[-1].tokens)
    manifest = {"format": prepared.FORMAT, "job": "", "content_hash": "", "dtype": "<u2", "shards": shards}
    (folder / prepared.MANIFEST).write_text(json.dumps(manifest | {"tokenizer_hash": tokenizer.hash}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True, type=Path)
    parser.add_argument("--documents", type=int, default=250_000_000)
    parser.add_argument("--validation", help="text to look up in the index, in place of the held-out part")
    args = parser.parse_args()
    if not args.folder.exists():
        make_up(args.folder, args.documents)
    for name in (hash_index.TABLE, hash_index.FENCES):
        with (args.folder / name).open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    start = time.perf_counter()
    data = open_training_data(
        str(args.folder), root=None, validation=args.validation, tokenizer=None, vocab_size=0
    )
    data.validation_rows(1024, 256)
    print(f"start-up on {data.parts[0].documents:,} documents: {time.perf_counter() - start:.2f} s")
    for batch_size, seq_len in [(8, 128), (32, 1024), (1024, 1024)]:
        for first in (1, 10**9):
            start = time.perf_counter()
            for step in range(first, first + 10):
                data.rows(0, step, batch_size, seq_len)
            seconds = (time.perf_counter() - start) / 10
            print(f"{batch_size} x {seq_len} from step {first:,}: {seconds * 1000:.2f} ms a step")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
