"""The code in the README and the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*")])]


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", (ROOT / page).read_text(), re.S)


def commands(page):
    """The arguments of each `criticr` command, with what is optional written out."""
    for line in "".join(blocks(page, "sh|bash")).replace("\\\n", " ").splitlines():
        if found := re.search(r"\bcriticr (.*)", line):
            words = shlex.split(re.sub(r"[\[\]]|(?<=\w)(\.\.\.|\|[\w|-]+)", "", found[1]), True)
            yield words
