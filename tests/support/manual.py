"""Reads the manual's code blocks."""

import re

from tests.support.host_build import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    assert {kind for kind, _ in fenced} <= {"python", "sh", "text"}, f"no test runs one of {page}'s"
    return [block for kind, block in fenced if kind == language]
