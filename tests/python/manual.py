"""The code in the README and in docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def pages_with(language):
    return sorted(page for page in PAGES if blocks(page, language))


def localised(text, places):
    """Puts a test's own model, folders and servers in place of those that a page names."""
    return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), text)
