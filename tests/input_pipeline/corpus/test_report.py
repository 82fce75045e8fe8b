import json
import shutil

import pytest

from input_pipeline.corpus.ratings import sum_ratings
from input_pipeline.io.errors import UserError
from tests.commands import succeeds
from tests.input_pipeline.corpus.made_up import build, prose, write_jsonl

MARKUP = '</div></script><script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1">$name'
ODD_ID = '"><script>window.ran = 1</script>'
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE, timeout=0)
        context = browser.new_context(offline=True)
        context.set_default_timeout(300_000)
        yield context.new_page()
        browser.close()


@pytest.mark.browser
def test_a_person_reads_the_report_rates_and_saves(tab, tmp_path):
    web = {ODD_ID: prose(1) + MARKUP, "copy": prose(2), "dropped": MARKUP, "short": prose(3, 40)}
    news = write_jsonl(tmp_path / "news.jsonl", {"a": prose(2), "b": prose(4)})
    build(tmp_path / "round 1", write_jsonl(tmp_path / "web.jsonl", web), f"news:{news}")
    report = (tmp_path / "round 1/report.html").as_uri()
    requests, errors = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.goto(report)

    rows = {row[0]: row[1:] for row in map(str.split, tab.locator("#funnel tr").all_inner_texts())}
    assert rows["Read"] == ["2", "4", "6"]
    assert rows["too_short"] == rows["exact_duplicate"] == ["0", "-1", "-1"]
    assert rows["Deduplicated"] == ["2", "1", "3"]
    assert "256–511" in tab.inner_text("#lengths")
    assert "2 copies" in tab.text_content("#clusters")
    tab.get_by_text("web, too_little_chinese: 1").click()
    assert MARKUP in tab.inner_text("#samples")
    assert MARKUP in tab.inner_text("#rate")
    assert tab.evaluate("[window.ran ?? 0, document.scripts.length, document.images.length]") == [0, 1, 0]

    tab.fill("#rater", "甲")
    for source, fluency, junk in (("web", "1 unreadable", "yes"), ("news", "4", "no")):
        form = tab.locator(f"form[data-source={source}]").first
        form.get_by_label(fluency, exact=True).check()
        form.get_by_label(junk, exact=True).check()
    tab.reload()
    assert tab.inner_text("#progress") == "2 of 3 rated"
    with tab.expect_download() as download:
        tab.click("#save")
    download.value.save_as(saved := tmp_path / "saved" / download.value.suggested_filename)
    assert ODD_ID in [rating["id"] for rating in json.loads(saved.read_text())["ratings"]]
    assert set(requests) == {report}
    assert not errors

    table = [line.split()[:5] for line in succeeds("ratings", f"--input={saved.parent}").stdout.splitlines()]
    assert table[1:] == [
        ["all", "1", "2", "2.50", "50.0%"],
        ["news", "1", "1", "4.00", "0.0%"],
        ["web", "1", "1", "1.00", "100.0%"],
    ]


def save(path, rater, saved, *answers, **changes):
    ratings = [
        {"key": key, "source": "web", "fluency": fluency, "junk": junk} for key, fluency, junk in answers
    ]
    file = {"format": 1, "corpus": "c", "name": "n", "rater": rater, "browser": "b", "saved": saved}
    path.write_text(json.dumps(file | {"ratings": ratings} | changes))


def test_a_later_save_replaces_the_same_persons_earlier_one(tmp_path):
    save(tmp_path / "1.json", "甲", 20, ("x", 5, False), ("y", 2, None))
    save(tmp_path / "2.json", "甲", 10, ("x", 1, True))
    save(tmp_path / "3.json", "乙", 15, ("x", 2, True))
    row = sum_ratings([str(tmp_path)])[0]
    assert (row["raters"], row["ratings"], row["fluency"], row["junk_share"]) == (2, 3, 3.0, 0.5)


@pytest.mark.parametrize(
    ("fluency", "changes", "message"),
    [(9, {}, "rating 1"), (1, {"format": 2}, "newer"), (1, {"ratings": None}, "not a file of ratings")],
)
def test_other_files_are_refused(tmp_path, fluency, changes, message):
    save(tmp_path / "1.json", "甲", 1, ("x", fluency, False), **changes)
    with pytest.raises(UserError, match=message):
        sum_ratings([str(tmp_path)])
