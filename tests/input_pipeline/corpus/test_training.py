import json
import math

import pytest

from input_pipeline.dataset.training_data import open_training_data
from tests.commands import refused, succeeds
from tests.input_pipeline.corpus.made_up import MENU, build, prose, records, texts, write_jsonl

SMALL = [
    "--config=tiny",
    "--config.model.num_layers=2",
    "--config.model.hidden_size=32",
    "--config.model.ffn_size=64",
    "--config.model.vocab_size=500",
    "--config.train.batch_size=8",
]


@pytest.mark.parametrize("sources", ["{0}", "{0}/kept/web=1,{0}/kept/news=3"], ids=["whole", "by source"])
def test_no_dropped_text_is_trained_on(tmp_path, sources):
    """Only dropped documents and removed lines hold the letter Q."""
    (tmp_path / "words.txt").write_text("甲甲 乙乙 丙丙 丁丁")
    web = [f"{prose(n)}\n上一篇：Q" for n in range(20)]
    web += ["Q太短了。", "Q" * 300, prose(50) + "Q甲甲乙乙丙丙丁丁", prose(30) + "Q"]
    news = write_jsonl(tmp_path / "news.jsonl", {f"news {n}": prose(n) for n in range(30, 50)})
    out = tmp_path / "out"
    build(
        out,
        write_jsonl(tmp_path / "web.jsonl", web),
        f"news:{news}",
        sensitive_words=str(tmp_path / "words.txt"),
    )
    assert ["Q" in record["text"] for record in records(out / "dropped")] == [True] * 4

    validation = write_jsonl(tmp_path / "validation.jsonl", [prose(99)])
    data = open_training_data(
        sources.format(out), root=None, validation=str(validation), tokenizer=None, vocab_size=500
    )
    trained_on = []
    for part in data.parts:
        document = []
        for token in part.tokens[0 : len(part.tokens)].tolist():
            if token == data.end_id:
                trained_on.append(data.tokenizer.decode(document))
                document = []
            else:
                document.append(token)
    assert sorted(trained_on) == sorted(texts(out / "kept").values())
    assert len(trained_on) == 40
    assert not any("Q" in text for text in trained_on)


@pytest.mark.slow
def test_the_proxy_ranks_cleaned_text_above_polluted_text(tmp_path):
    good = [prose(n) for n in range(150)]
    junk = [f"厂家直销，全场包邮，加微信{n}，免费领取。" * 10 for n in range(150)]
    polluted = write_jsonl(
        tmp_path / "polluted.jsonl", [f"{MENU}\n{t}\n{MENU}" for t in good + good[:5] * 20] + junk
    )
    build(tmp_path / "cleaned", polluted)
    assert sorted(texts(tmp_path / "cleaned/kept").values()) == sorted(good)
    validation = write_jsonl(tmp_path / "validation.jsonl", [prose(n) for n in range(200, 230)])
    flags = [
        "--input",
        polluted,
        tmp_path / "cleaned",
        f"--validation={validation}",
        f"--out={tmp_path / 'runs'}",
    ]
    best, worst = map(json.loads, succeeds("compare-corpora", *flags, *SMALL, "--json").stdout.splitlines())
    assert best["corpus"] == str(tmp_path / "cleaned")
    assert best["perplexity"] < 0.95 * worst["perplexity"]
    assert best["trained_tokens"] == worst["trained_tokens"] == best["corpus_tokens"] // 512 * 512
    runs = sorted((tmp_path / "runs").glob("corpus-*"))
    assert len({(run / "tokenizer.model").read_bytes() for run in runs}) == 1
    last_step = json.loads((runs[1] / "metrics.jsonl").read_text().splitlines()[-1])
    assert best["perplexity"] == pytest.approx(math.exp(last_step["validation_loss"]))


def test_one_corpus_is_no_comparison(tmp_path):
    assert "two corpora" in refused(
        "compare-corpora", "--input=a", "--validation=b", f"--out={tmp_path}", *SMALL
    )
