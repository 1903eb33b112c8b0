"""MkDocs hooks that bring the README, the changelog and examples/ into the site, with working links."""

import pathlib
import re
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parent.parent


def on_files(files: Files, config: Any) -> Files:
    sources = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}
    pages = {
        page: (ROOT / name).read_text("utf-8").replace("](docs/", "](") for page, name in sources.items()
    }
    for folder in ("examples", "examples/configs"):
        paths = sorted(p for p in (ROOT / folder).iterdir() if p.suffix in (".py", ".yaml"))
        pages[f"{folder}/index.md"] = f"# {folder}/\n\n" + "".join(
            f"- [{p.name}]({p.name}.md)\n" for p in paths
        )
        for path in paths:
            code = path.read_text("utf-8")
            pages[f"{folder}/{path.name}.md"] = f"# {path.name}\n\n````{path.suffix[1:]}\n{code}````\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    def page(link: re.Match[str]) -> str:
        return f"]({link[1]}{'.md' if '.' in link[1] else '/index.md'})"

    return re.sub(r"]\(\.\./(examples[^)]*)\)", page, markdown)
