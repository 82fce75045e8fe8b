import time
from statistics import fmean

import pytest

from benchmarks.corpus.pages import f1, gold_pages
from input_pipeline.corpus.characters import decode_page
from input_pipeline.corpus.drop import Drop
from input_pipeline.corpus.extract import main_text
from tests.input_pipeline.corpus.made_up import build, page, prose

ARTICLE = prose(1, 120, paragraphs=3)
EXPECTED = f"今天的一条新闻标题\n{ARTICLE}"


def reason(html):
    with pytest.raises(Drop) as caught:
        main_text(html)
    return caught.value.reason


def test_paragraphs_are_kept_and_navigation_is_dropped():
    assert main_text(page(ARTICLE)) == EXPECTED


@pytest.mark.parametrize(
    "extra",
    [
        f"<script>var a = '{prose(2)}'</script><style>p {{}}</style><!-- {prose(3)} -->",
        f'<div style="display: none">{prose(2, 60)}</div><span hidden>{prose(3, 60)}</span>',
        f'<div class="commentList">{"".join(f"<p>{prose(n, 200)}</p>" for n in range(10, 40))}</div>',
        f"<aside>{prose(2, 100)}</aside>",
        '<p><a href="/next">下一篇文章的标题</a></p><p>责任编辑：某人</p><p>【打印本页】【关闭窗口】</p>',
    ],
    ids=["code", "hidden", "comments", "aside", "buttons"],
)
def test_what_is_not_the_article_is_left_out(extra):
    assert main_text(page(ARTICLE).replace("</p></div>", f"</p>{extra}</div>")) == EXPECTED


def test_inline_markup_wrapped_lines_tables_and_code():
    body = (
        f"<p>{ARTICLE[:60]}</p><p>前<b>半</b>句\n  接着<a href='/x'>链接</a>"
        "和 some\n words &amp; 结束。<br>换行之后。</p>"
        "<table><tr><td>北京</td><td><b>12</b></td></tr></table>"
        "<pre>if a:\n    b()</pre><p>最后一句话，写在这里。</p>"
    )
    assert main_text(f"<div>{body}</div>").split("\n")[1:] == [
        "前半句接着链接和 some words & 结束。",
        "换行之后。",
        "北京\t12",
        "if a:",
        "    b()",
        "最后一句话，写在这里。",
    ]


def test_a_page_of_comments_alone_is_a_discussion():
    posts = [prose(n, 80) for n in range(5)]
    html = "".join(f'<div class="comment"><a href="/u">某人</a><p>{post}</p></div>' for post in posts)
    assert main_text(f'<div id="comments">{html}</div>').split("\n") == posts


def test_a_misleading_class_name_does_not_lose_the_article():
    assert main_text(page(ARTICLE).replace("<div><h1>", '<div class="has-sidebar"><h1>')) == EXPECTED


def test_a_short_article_beats_a_longer_footer_and_may_begin_with_a_link():
    short = prose(1, 60)
    html = page(f'<a href="/from">摘自另外一家报纸的网站</a>\n{short}') + f"<div>{prose(2, 100)}</div>"
    assert main_text(html) == f"今天的一条新闻标题\n{short}"


def test_link_lists_and_empty_pages_have_their_reasons():
    assert reason(page("")) == "navigation_page"
    assert reason("") == reason("<frameset></frameset>") == "no_text"


@pytest.mark.parametrize(
    "opening", ["<div>", "<span>", "<b x>", "<ul><li>", "<table><tr><td>", "<p><div></i>"]
)
def test_runaway_nesting_is_dropped_quickly(opening):
    start = time.process_time()
    assert reason(opening * 100_000 + ARTICLE) == "too_deep"
    assert time.process_time() - start < 2  # parsing it would take ten times as long


def test_a_long_page_of_unclosed_tags_is_not_taken_for_a_deep_one():
    table = "<table>" + "<tr><td><font>甲<td><font>乙" * 5000 + "</table>"
    assert ARTICLE in main_text(page(ARTICLE) + table)


@pytest.mark.parametrize("declared", ["utf-8", "gb2312", "big5", "iso-8859-1"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk", "gb18030", "big5"])
def test_the_declared_encoding_plays_no_part(encoding, declared):
    text = "這是一個用來測試的網頁，裡面的文字不應該變成亂碼。" + "𠮷" * (encoding == "gb18030")
    html = f'<meta charset="{declared}"><p>{text}</p>'
    assert decode_page(html.encode(encoding)) == html


@pytest.mark.parametrize("script_bytes", [20_000, 500_000])
def test_gbk_after_a_long_script_comes_out_intact(script_bytes):
    html = page(ARTICLE, head=f"<script>{'a=1;' * (script_bytes // 4)}</script>")
    assert main_text(decode_page(html.encode("gbk"))) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_a_character_cut_in_half_does_not_spoil_the_page(encoding):
    data = "标题".encode(encoding)[:-1] + b"<br>" + page(ARTICLE).encode(encoding)
    assert ARTICLE in main_text(decode_page(data))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("오늘은 날씨가 좋습니다. 한국어 페이지입니다.", "euc-kr"),
        ("Привет, это страница о погоде. ", "cp1251"),
    ],
)
def test_another_language_never_becomes_false_chinese(text, encoding):
    with pytest.raises(Drop, match="unknown_encoding"):
        decode_page((text * 30).encode(encoding))


def test_f1_on_the_reporting_half(shared):
    def extracted(path):
        try:
            return main_text(decode_page(path.read_bytes()))
        except Drop:
            return ""

    assert fmean(f1(extracted(p.path), p.gold) for p in gold_pages("reporting", shared / "data")) >= 0.85


def test_real_link_lists_have_no_main_text_worth_keeping(shared, tmp_path):
    assert build(tmp_path / "lists", shared / "data/web/gne/test_list_page")["kept"] == 0
    assert build(tmp_path / "gbk", shared / "data/web/netease-gbk")["kept"] == 10
