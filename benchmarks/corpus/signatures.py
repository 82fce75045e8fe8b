"""MinHash signatures from text, 128 values over character 5-grams, beside rensa on one core.

pip install ".[corpus]" rensa && python -m benchmarks.corpus.signatures
"""

import os
import time

from benchmarks.corpus.pages import DATA
from input_pipeline.corpus.minhash import PERMUTATIONS, signatures
from input_pipeline.readers.documents import read_documents

os.environ["RAYON_NUM_THREADS"] = "1"
from rensa import RMinHash


def grams(text: str) -> list[str]:
    return [text[i : i + 5] for i in range(len(text) - 4)]


def main() -> None:
    texts = [document.text for path in DATA.glob("text/news-*") for document in read_documents(path)]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    batches = [texts[i : i + 16] for i in range(0, len(texts), 16)]
    ready = [grams(text) for text in texts[:2000]]
    systems = {
        "pangu-jax": lambda: signatures(texts, 5),
        "rensa, a text at a time": lambda: [RMinHash(PERMUTATIONS, 0).update(grams(text)) for text in texts],
        "rensa, in batches": lambda: [
            RMinHash.digest_matrix_from_token_sets(list(map(grams, batch)), PERMUTATIONS, 0)
            for batch in batches
        ],
        "rensa, sampling (rho)": lambda: [
            RMinHash.digest_matrix_from_token_sets_rho(list(map(grams, batch)), PERMUTATIONS, 0)
            for batch in batches
        ],
        "rensa, 5-grams given": lambda: RMinHash.digest_matrix_from_token_sets(ready, PERMUTATIONS, 0),
    }
    for name, sign in systems.items():
        seconds = []
        for _ in range(3):
            start = time.process_time()
            sign()
            seconds.append(time.process_time() - start)
        size = sum(len(text.encode()) for text in texts[:2000]) / 1e6 if "given" in name else megabytes
        print(f"{name:25} {size / min(seconds):6.1f} MB/s")


if __name__ == "__main__":
    main()
