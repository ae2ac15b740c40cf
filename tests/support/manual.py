"""The manual's pages, and their fenced examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def extract_examples(page):
    """Each fenced block's language and text."""
    return FENCE.findall(page.read_text())
