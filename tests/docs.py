"""The fenced snippets of a docs page, so that tests can run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    """The code blocks of one language in a page, which is named from the repository's root."""
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), flags=re.S | re.M)
