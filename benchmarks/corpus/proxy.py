"""The proxy comparison on real news: polluted with spam, menus and copies, and cleaned by `corpus`.

python -m benchmarks.corpus.proxy
"""

import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import orjson

from benchmarks.corpus.pages import DATA
from benchmarks.corpus.scaling import MAIN
from input_pipeline.readers.documents import read_documents

MENUS = (
    "首页 | 新闻 | 体育 | 娱乐 | 财经 | 科技 | 汽车 | 房产 | 登录 | 注册",
    "关于我们 - 联系我们 - 广告服务 - 友情链接 - 网站地图\n版权所有 © 2020 未经授权禁止转载",
)


def spam_bodies() -> list[str]:
    with tarfile.open(DATA / "spam/emails.tar.gz") as archive:
        files = [archive.extractfile(member) for member in archive if "spam/" in member.name]
        mails = [file.read().replace(b"\r\n", b"\n") for file in files if file]
    return sorted({mail.partition(b"\n\n")[2].decode("gb18030", "ignore").strip() for mail in mails} - {""})


def main() -> None:
    rng = random.Random(0)
    news = [document.text for document in read_documents(DATA / "text/news-chinanews.jsonl.gz")]
    spam = spam_bodies()
    rng.shuffle(news)
    rng.shuffle(spam)
    original = news[600:]
    pages = [f"{MENUS[0]}\n{text}\n{MENUS[1]}" for text in original + original[:46] * 15]
    files = {
        "validation": news[:200],
        "good": news[200:600],
        "spam": spam[:400],
        "polluted": pages + spam[400:] * 2,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, texts in files.items():
            Path(folder, f"{name}.jsonl").write_bytes(b"\n".join(orjson.dumps({"text": t}) for t in texts))
        for command in (
            "train-filters --good=good.jsonl --spam=spam.jsonl --out=filters",
            "corpus --input=polluted.jsonl --out=cleaned --config.corpus.classifiers=filters",
            "compare-corpora --input polluted.jsonl cleaned --validation=validation.jsonl --out=runs "
            "--tokens=800000 --seeds=2 --config=tiny --config.train.eval_every=10000",
        ):
            subprocess.run([sys.executable, MAIN, *command.split()], cwd=folder, check=True)


if __name__ == "__main__":
    main()
