"""The manual's examples and the tutorials run, and the manual's links lead somewhere."""

import os
import re
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from helpers import ROOT, quietly

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = [ROOT / "nbs" / "index.ipynb", *sorted((ROOT / "nbs" / "tutorials").glob("*.ipynb"))]


def examples(page):
    """Each Python block, and whether it can run. One that cannot follows the comment `<!-- not run: REASON -->`."""
    found = re.findall(r"(<!-- not run: .*-->\n+)?```python\n((?s:.*?))```", page.read_text(encoding="utf-8"))
    return [(code, not mark) for mark, code in found]


@pytest.mark.whole
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code, can_run in examples(page):
        compiled = compile(code, page.name, "exec")
        if can_run:
            with quietly():
                exec(compiled, names)


@pytest.mark.whole
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_tutorial_runs_in_a_kernel_and_has_kept_its_outputs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.read(path, 4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=1500, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_every_link_of_the_manual_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken
