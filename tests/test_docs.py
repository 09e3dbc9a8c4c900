import re
from dataclasses import fields

import pytest

from tests.kit import ROOT
from trainer import TrainerArgs, TrainerConfig
from trainer.hooks.base import CALLBACKS, EVENTS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# Two pages have tests of their own.
WITH_BLOCKS = [page for page in PAGES if python_blocks(page) and page.stem not in ("tutorial", "recipes")]


@pytest.mark.parametrize("page", WITH_BLOCKS, ids=lambda page: page.name)
def test_the_python_blocks_run(page, warnings_of):
    names = {"__name__": "page"}
    for number, block in enumerate(python_blocks(page)):
        if page.name == "coming-from.md":  # each is a whole script
            names = {"__name__": "page"}
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    assert warnings_of() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text().split("```")[::2])
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_page_agrees_with_the_dataclasses():
    rows = re.findall(
        r"^\| `([a-z_0-9]+)` \| `(.*?)` \| (.*) \|$", (ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    expected = [
        (each.name, repr(cls()[each.name]), each.metadata["help"])
        for cls in (TrainerArgs, TrainerConfig)
        for each in fields(cls)
    ]
    assert [(name, default, text.partition(" One of ")[0]) for name, default, text in rows] == expected


def test_the_hooks_page_has_every_event():
    text = (ROOT / "docs/hooks.md").read_text()
    assert [name for name in (*EVENTS, *CALLBACKS) if f"`{name}`" not in text] == []
