"""The manual's pages, taken apart."""

import dataclasses
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return (
            self.path.name if self.path.parent.name != "manual" else f"{self.path.parts[-3]}-{self.path.name}"
        )

    @property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    @property
    def prose(self):
        return FENCED.sub("", self.text)

    @property
    def blocks(self):
        """Each one's language and text."""
        return FENCED.findall(self.text)

    @property
    def spans(self):
        """The code within the prose."""
        return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", self.prose)]

    @property
    def links(self):
        return re.findall(r"\]\(([^)]+)\)", self.prose)

    @property
    def anchors(self):
        """As GitHub makes them."""
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def is_still_shown(released):
    """Whether one of today's pages has all of its examples, word for word and in order."""
    remainders = (iter(page.blocks) for page in PAGES)
    return any(all(block in rest for block in released.blocks) for rest in remainders)


# A program that follows a release's manual keeps working. Examples that today's manual repeats run only once.
RELEASED = [Page(path) for path in sorted(ROOT.glob("tests/release/recorded/*/manual/*.md"))]
EXAMPLES = [*PAGES, *(page for page in RELEASED if not is_still_shown(page))]


def commands(script):
    """The words of each line of a shell block, less the variables that are set before them."""
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            words.pop(0)
        if words:
            yield words
