"""MkDocs hooks that bring the README and the examples into the site. The pages' own links work in a clone."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    readme = re.sub(r"\]\(docs/", "](", (ROOT / "README.md").read_text("utf-8"))
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, "LICENSE.txt", content=(ROOT / "LICENSE.txt").read_text("utf-8")))
    for path in (each for each in (ROOT / "examples").iterdir() if each.is_file()):
        page = f"# {path.name}\n\n```{path.suffix[1:]}\n{path.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:\.\./)?examples/(\w+)\.\w+\)", r"](examples/\1.md)", markdown)
