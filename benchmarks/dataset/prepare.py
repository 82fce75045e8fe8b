"""`prepare` on one core, beside jieba + SentencePiece and beside bare SentencePiece.

    python benchmarks/dataset/prepare.py --input=TEXT --released=vocab.model

Ours is the whole command, from starting Python to the finished data set. The peers only encode text that is
already in memory. Every document's ids must be the same on both sides.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sentencepiece
from etils import epath

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from input_pipeline.dataset.prepared import Prepared  # noqa: E402
from input_pipeline.readers.text_files import find_text_files  # noqa: E402
from input_pipeline.tokenizer.tokenizer import Tokenizer  # noqa: E402
from input_pipeline.tokenizer.vocabulary import train_tokenizer  # noqa: E402

Encode = Callable[[list[str]], list[np.ndarray]]


def bare_sentencepiece(tokenizer: Tokenizer) -> Encode:
    model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model_bytes)
    return lambda texts: model.encode(texts, return_type="numpy", num_threads=1)


def jieba_and_sentencepiece(tokenizer: Tokenizer) -> Encode:
    import jieba

    jieba.setLogLevel("ERROR")
    jieba.initialize()
    marks, encode = str.maketrans(" \n", "▂▃"), bare_sentencepiece(tokenizer)
    return lambda texts: encode(
        [" ".join(word.translate(marks) for word in jieba.cut(text)) for text in texts]
    )


def compare(
    name: str, source: str, texts: list[str], tokenizer: Tokenizer, peer: Encode, repeats: int
) -> None:
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    tokenizer.encode_batch(texts[:5000])  # Numba compiles once for each installation
    rounds = [one_round(source, texts, tokenizer, peer) for _ in range(repeats)]
    seconds, peer_seconds = np.median(rounds, axis=0)
    print(
        f"{name}: prepare {megabytes / seconds:.1f} MB/s, peer {megabytes / peer_seconds:.2f} MB/s, "
        f"ratio {peer_seconds / seconds:.2f} (by round: {', '.join(f'{b / a:.2f}' for a, b in rounds)}); "
        f"same ids on {len(texts):,} documents, {megabytes:.1f} MB"
    )


def one_round(source: str, texts: list[str], tokenizer: Tokenizer, peer: Encode) -> tuple[float, float]:
    start = time.perf_counter()
    expected = peer(texts)
    peer_seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "tokenizer.model"), epath.Path(scratch, "out")
        model.write_bytes(tokenizer.model_bytes)
        command = [ROOT / "main.py", "prepare", f"--input={source}", f"--out={out}", f"--tokenizer={model}"]
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        seconds = time.perf_counter() - start
        expected_tokens = np.concatenate([np.append(ids, tokenizer.end_id) for ids in expected if len(ids)])
        np.testing.assert_array_equal(Prepared(out).tokens[:], expected_tokens)
    return seconds, peer_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", required=True)
    parser.add_argument("--released", help="the authors' vocab.model")
    parser.add_argument("--ours", help="a tokenizer of ours; by default one of 40,000 is trained first")
    args = parser.parse_args()
    files = find_text_files([args.input])
    texts = [text for file in files for text in file.texts()]
    ours = Tokenizer.load(args.ours) if args.ours else train_tokenizer([(files, 1.0)], 40_000)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    compare("our vocabulary", args.input, texts, ours, bare_sentencepiece(ours), 3)
    if args.released:
        released = Tokenizer.load(args.released)
        compare("released vocabulary", args.input, texts, released, jieba_and_sentencepiece(released), 1)


if __name__ == "__main__":
    main()
