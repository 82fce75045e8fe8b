"""The pages with gold text, split by site into a tuning half and a reporting half, and their score."""

import hashlib
import html
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlparse

DATA = Path(__file__).parents[3] / "shared" / "data"
SETS = ("magic-html", "daniel", "content-extraction")


@dataclass(frozen=True)
class Page:
    collection: str
    site: str
    path: Path
    gold: str


def gold_pages(half: str, data: Path = DATA) -> list[Page]:
    """The "tuning" or "reporting" half. Where a page's site is known, the site is in one half only."""
    pages = _all_pages(data / "web")
    sizes = Counter(page.site for page in pages)
    halves: dict[str, list[Page]] = {"tuning": [], "reporting": []}
    for site in sorted(sizes, key=lambda site: (-sizes[site], hashlib.sha256(site.encode()).digest())):
        of_site = [page for page in pages if page.site == site]
        collections = {page.collection for page in of_site}
        smaller = min(halves.values(), key=lambda h: sum(page.collection in collections for page in h))
        smaller += of_site
    return halves[half]


def f1(text: str, gold: str) -> float:
    """Over character 4-grams, with white space removed."""
    found, wanted = _grams(text), _grams(gold)
    return 2 * (found & wanted).total() / max(1, found.total() + wanted.total())


def _grams(text: str) -> Counter[str]:
    text = "".join(text.split())
    return Counter(text[i : i + 4] for i in range(len(text) - 3))


def _all_pages(web: Path) -> list[Page]:
    pages = []
    for base in sorted(web.glob("magic-html/*/base.json")):
        for name, entry in json.loads(base.read_bytes()).items():
            site = _site(urlparse(entry["url"]).netloc)
            pages.append(Page("magic-html", site, base.parent / "htmls" / f"{name}.html", entry["content"]))
    for path in sorted(web.glob("daniel/html/*")):
        gold = _without_tags((web / "daniel/reference" / path.name).read_text("utf-8"))
        pages.append(Page("daniel", _site(path.name.split("_")[1]), path, gold))
    for path in sorted(web.glob("content-extraction/original/*")):
        gold = (web / "content-extraction/cleaned" / f"{path.stem}.txt").read_text("utf-8", "replace")
        pages.append(Page("content-extraction", path.stem, path, _without_tags(gold)))
    return pages


def _site(host: str) -> str:
    return [label for label in host.split(".") if label not in ("com", "cn", "org", "gov", "net")][-1]


def _without_tags(markup: str) -> str:
    return html.unescape(re.sub(r"</?\w+>", "", markup))
