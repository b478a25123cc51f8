"""Fails if a page of the built site links to a page, a file or an anchor that is not there."""

import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

SITE = Path(__file__).parent.parent / "_docs"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.anchors = set(), {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name in ("href", "src") and value:
                self.links.add(value)
            elif name in ("id", "data-anchor-id"):
                self.anchors.add(value)


page_at = cache(Page)


def broken_links(site):
    for path in sorted(site.rglob("*.html")):
        for link in map(urlsplit, sorted(page_at(path).links)):
            if link.scheme or link.netloc:
                continue
            start = site if link.path.startswith("/") else path.parent
            target = (start / unquote(link.path).lstrip("/")).resolve() if link.path else path
            if not target.exists() or (
                target.suffix == ".html" and unquote(link.fragment) not in page_at(target).anchors
            ):
                yield f"{path.relative_to(site)}: {link.geturl()}"


if __name__ == "__main__":
    if not (SITE / "index.html").exists():
        sys.exit("The site is not built")
    if broken := list(broken_links(SITE)):
        sys.exit("Broken links:\n" + "\n".join(broken))
    print("The site has no broken link")
