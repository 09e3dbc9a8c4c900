"""MkDocs hooks that add the README, the changelog and the examples. The pages' own links work in a clone."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for name, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = re.sub(r"\]\(docs/", "](", (ROOT / name).read_text("utf-8"))
        files.append(File.generated(config, page, content=text))
    files.append(File.generated(config, "LICENSE.txt", content=(ROOT / "LICENSE.txt").read_text("utf-8")))
    for path in (each for each in (ROOT / "examples").iterdir() if each.is_file()):
        page = f"# {path.name}\n\n```{path.suffix[1:]}\n{path.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:\.\./)?examples/(\w+)\.\w+\)", r"](examples/\1.md)", markdown)
