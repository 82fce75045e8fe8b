"""Random items in each publisher's layout, and the solved text that the paper's template makes of them."""

import json
import random

from input_pipeline.readers.text_files import find_text_files
from input_pipeline.tokenizer.vocabulary import MIN_VOCAB_SIZE, train_tokenizer

ALPHABET = "天地玄黄宇宙洪荒日月盈辰宿列张寒暑往秋收冬藏闰余成岁律吕调阳云腾致雨露结霜金生丽水玉出昆冈"
SECTIONS = {"100": "故事", "103": "体育", "104": "财经", "107": "汽车", "110": "军事"}
APPS = ["打车", "地图", "租房", "外卖", "相机", "记账"]


def write(path, content):
    """A list under a name that ends in `l` is written as JSON lines, without that letter."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path, content = path.with_suffix(".json"), "".join(as_json(record) + "\n" for record in content)
    path.write_text(content if isinstance(content, str) else as_json(content, indent=1), encoding="utf-8")
    return path


def as_json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def write_tasks(folder, count, seed=0):
    """Returns the solved texts by task."""
    rng, solved = random.Random(seed), {}

    def word(length=2):
        return "".join(rng.sample(ALPHABET, length))

    def items(name, make):
        records, solved[name] = zip(*(make(n, word(6), word(4), word()) for n in range(count)), strict=True)
        return list(records)

    def reading(passage, question, answer):
        return f"阅读文章：{passage}\n问：{question}\n答：{answer}"

    def squad(n, a, b, c):
        qas = [{"id": f"Q{n}", "question": b, "answers": [{"text": c, "answer_start": 0}]}]
        return {"paragraphs": [{"context": a, "qas": qas}]}, reading(a, b, c)

    def dureader(n, a, b, c):
        documents = [{"is_selected": False, "paragraphs": [word()]}, {"is_selected": True, "paragraphs": [a]}]
        return {"documents": documents, "question": b, "answers": [c], "question_id": n}, reading(a, b, c)

    def webqa(n, a, b, c):
        return (
            f"Q{n}",
            {"question": b, "evidences": {"E": {"answer": [c], "evidence": a}}},
        ), f"问：{b}\n答：{c}"

    def story(a, b):
        return f"1 ||| {a[:3]} {a[3:]} 。\n2 ||| {b[:2]} XXXXX {b[2:]}\n", f"{b[:2]} XXXXX {b[2:]}"

    def pd_cft(n, a, b, c):
        lines, query = story(a, b)
        return f"{lines}3 ||| {query} ||| {c}\n", f"{a}。{b[:2]}{c}"

    def cmrc2017(n, a, b, c):
        lines, query = story(a, b)
        return (f"{lines}<qid_{n}> ||| {query}\n", f"<qid_{n}> ||| {c}\n"), f"{a}。{b[:2]}{c}"

    def user(n, a, b, c):
        return (f"1 ||| {a}\n<qid_{n}> ||| {b}\n", f"<qid_{n}> ||| {c}\n"), reading(a, b, c)

    def wplc(n, a, b, c):
        return {"masked_text": f"{a}<mask><mask>。", "correct_word": c}, a + c

    def chid(n, a, b, c):
        idioms, gold = [word(4) for _ in range(7)], rng.randrange(7)
        return {"content": f"{a}#idiom#{b}", "candidates": idioms, "answer": gold}, a + idioms[gold] + b

    def cmrc2019(n, a, b, c):
        choices, gold = [word(rng.randint(3, 5)) for _ in range(4)], rng.randrange(4)
        record = {"context_id": f"P{n}", "context": f"{a}[BLANK1]{b}", "choices": choices, "answers": [gold]}
        return record, a + choices[gold] + b

    def labelled(words, fields, text):
        def make(n, a, b, c):
            label = rng.choice(list(words))
            return fields(a, b, c, label) | {"label": label}, text.format(a=a, b=b, c=c, label=words[label])

        return make

    def pair(a, b, *_):
        return {"sentence1": a, "sentence2": b}

    def pronoun(a, b, c, _):
        target = {"span1_text": c, "span1_index": 0, "span2_text": "他", "span2_index": 9}
        return {"text": f"{c}{a}，他{b}", "target": target}

    def c3(n, a, b, c):
        choices = rng.sample([c, word(3), word(3), word(4)], 4)
        record = [[a], [{"question": b, "choice": choices, "answer": c}], str(n)]
        return record, f"问: {b}\n答:{c}\n该答案来自对话: {a}"

    write(folder / "cmrc2018/cmrc2018_dev.json", {"data": items("cmrc2018", squad)})
    write(folder / "drcd/DRCD_dev.json", {"data": items("drcd", squad)})
    write(folder / "dureader/devset/zhidao.dev.jsonl", items("dureader", dureader))
    solved["dureader_open"] = [text[text.index("问：") :] for text in solved["dureader"]]
    write(folder / "webqa/me_test.ann.json", dict(items("webqa", webqa)))
    write(folder / "pd_cft/cft/cft.test.human", "".join(items("pd_cft", pd_cft)))
    for track, name, make in (("cloze", "cmrc2017", cmrc2017), ("user", "cmrc2017_user", user)):
        for suffix, lines in zip(("doc_query", "answer"), zip(*items(name, make), strict=True), strict=True):
            write(folder / f"cmrc2017/{track}.valid.{suffix}", "".join(lines))
    write(folder / "wplc/dev.jsonl", items("wplc", wplc))
    write(folder / "chid/test_public.jsonl", items("chid", chid))
    write(folder / "cmrc2019/cmrc2019_dev.json", {"data": items("cmrc2019", cmrc2019)})
    write(folder / "c3/d-dev.json", items("c3", c3))
    relations = {"entailment": "对", "neutral": "或许", "contradiction": "错"}
    apps = {str(n): name for n, name in enumerate(APPS)}
    for name, words, fields, text in (
        ("cmnli", relations, pair, "{a}?{label}，{b}"),
        ("ocnli", relations, pair, "{a}?{label}，{b}"),
        ("afqmc", {"1": "相同", "0": "不同"}, pair, "下面两个句子语义{label}：{a}。{b}"),
        ("tnews", SECTIONS, lambda a, *_: {"sentence": a}, "这是关于{label}的文章：{a}"),
        ("iflytek", apps, lambda a, *_: {"sentence": a}, "这是关于{label}的应用程序：{a}"),
        (
            "csl",
            {"1": "是", "0": "不是"},
            lambda a, b, c, _: {"abst": a, "keyword": [b, c]},
            "摘要：{a}，关键词：{b}、{c}{label}真实关键词",
        ),
        (
            "cluewsc2020",
            {"true": "是", "false": "不是"},
            pronoun,
            "{c}{a}，他{b}\n“他{b}”中的“他”{label}指{c}",
        ),
    ):
        write(folder / f"{name}_public/dev.jsonl", items(name, labelled(words, fields, text)))
    write(
        folder / "iflytek_public/labels.jsonl", [{"label": n, "label_des": name} for n, name in apps.items()]
    )
    return solved | {f"{name}_all_labels": solved[name] for name in ("tnews", "iflytek")}


def write_added_tasks(folder, count, seed=0):
    """Sentiment, summaries and translation. Returns each task's passages with their answers."""
    rng = random.Random(seed)

    def words(length, alphabet=ALPHABET):
        return ["".join(rng.sample(alphabet, length)) for _ in range(count)]

    def reviews():
        """The first character gives the verdict away."""
        return [(text, int(ALPHABET.index(text[0]) % 2)) for text in words(4)]

    hotels, meals = reviews(), reviews()
    for name, part in (("train", hotels[count // 5 :]), ("dev", hotels[: count // 5])):
        write(folder / f"sentiment/ChnSentiCorp/{name}.txt", "".join(f"{a}\t{b}\n" for a, b in part))
    write(folder / "sentiment/waimai_10k.csv", "label,review\n" + "".join(f"{b},{a}\n" for a, b in meals))
    posts, papers = (list(zip(words(8), words(3), strict=True)) for _ in range(2))
    block = "<doc id=0>\n<human_label>{}</human_label>\n<summary>\n{}\n</summary>\n"
    block += "<short_text>\n{}\n</short_text>\n</doc>\n"
    blocks = [block.format(3, b, a) for a, b in posts] + [block.format(2, "天", "地")]
    write(folder / "summarisation/lcsts/PART_III.txt", "".join(blocks))
    write(folder / "summarisation/csl/dev.tsv", "".join(f"to title\t{a}\t{b}\n" for a, b in papers))
    english, chinese = words(6, "abcdefghij"), words(5)
    write(folder / "translation/newstest2019-src.eng.txt", "\n".join(english))
    write(folder / "translation/newstest2019-ref.zho-CN.txt", "\n".join(chinese))
    return {
        "chnsenticorp": [(text, ("差评", "好评")[label]) for text, label in hotels],
        "waimai": [(text, ("差评", "好评")[label]) for text, label in meals],
        "lcsts": posts,
        "csl_title": papers,
        "en_zh": list(zip(english, chinese, strict=True)),
        "zh_en": list(zip(chinese, english, strict=True)),
    }


def tokenizer_for(texts, folder, merges=0):
    """Without merges, a token is a character."""
    file = write(folder / "text.jsonl", [{"text": text} for text in texts])
    size = MIN_VOCAB_SIZE + len(set("".join(texts))) + merges
    return train_tokenizer([(find_text_files([str(file)]), 1.0)], size)
