"""Time and memory of the `corpus` command at 100 MB and 1 GB, on pages and on text, with one worker.

python -m benchmarks.corpus.scaling
"""

import argparse
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson

from benchmarks.corpus.pages import DATA
from input_pipeline.corpus.characters import code_points, decode_page
from input_pipeline.readers.documents import read_documents

MAIN = Path(__file__).parents[2] / "main.py"
SWAPPED = code_points(
    "的一是不了在人有我他中大和地到以要就出也生能而子得年作用道行所然家事成方多学如都同工市新日月公全"
)


def variants(texts: list[str], megabytes: float) -> Iterator[str]:
    """The texts again and again: near copies every fourth time, and otherwise with characters swapped."""
    swapped = np.unique(SWAPPED)
    left = megabytes * 1e6
    for repeat in itertools.count():
        table = np.arange(0x110000, dtype=np.uint32)
        if repeat % 4:
            table[swapped] = np.random.default_rng(repeat).permutation(swapped)
        for text in texts:
            text = table[code_points(text)].tobytes().decode("utf-32-le").replace("。", f"{repeat}。", 1)
            yield text
            if (left := left - len(text.encode())) <= 0:
                return


def write_warc(path: Path, megabytes: float) -> None:
    patterns = ("magic-html/*/htmls/*", "daniel/html/*", "content-extraction/original/*", "netease-gbk/*")
    pages = [decode_page(file.read_bytes()) for p in patterns for file in sorted((DATA / "web").glob(p))]
    with path.open("wb") as file:
        for number, page in enumerate(variants(pages, megabytes)):
            block = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n" + page.encode()
            header = (
                f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Record-ID: <urn:page:{number}>\r\n"
                f"WARC-Date: 2024-01-01T00:00:00Z\r\nWARC-Target-URI: http://example.com/{number}\r\n"
                "WARC-Identified-Payload-Type: text/html\r\n"
                "Content-Type: application/http; msgtype=response\r\n"
                f"Content-Length: {len(block)}\r\n\r\n"
            )
            file.write(gzip.compress(header.encode() + block + b"\r\n\r\n", 1))


def write_text(path: Path, megabytes: float) -> None:
    texts = [document.text for file in sorted(DATA.glob("text/news-*")) for document in read_documents(file)]
    with path.open("wb") as file:
        for number, text in enumerate(variants(texts, megabytes)):
            file.write(orjson.dumps({"id": str(number), "text": text}) + b"\n")


def measured(*command: object) -> tuple[float, float, float]:
    """Wall seconds, processor seconds and peak GB of a command, with its start-up."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", choices=["pages", "text"], nargs="+", default=["pages", "text"])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("flags", nargs="*", help="after --, further flags for `corpus`")
    args = parser.parse_args()
    for sort, megabytes in itertools.product(args.input, args.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "pages.warc.gz" if sort == "pages" else "text.jsonl")
            (write_warc if sort == "pages" else write_text)(path, megabytes)
            flags = [f"--input={path}", f"--out={folder}/out", "--workers=1", *args.flags]
            wall, processor, peak = measured(MAIN, "corpus", *flags)
            report = json.loads(Path(folder, "out/report.json").read_text())
            print(
                f"{sort:5} {megabytes:5} MB: {wall:5.1f} s, {processor:5.1f} s of processor, "
                f"{megabytes / processor:4.1f} MB/s, {peak:.2f} GB; "
                f"kept {report['kept']:,} of {report['read']:,}",
                flush=True,
            )


if __name__ == "__main__":
    main()
