"""A hook for MkDocs that adds the pages which live outside docs/, such as the README and the examples.

Links are written to work in the repository. On the site, docs/ and the repository's root are one folder, so the links
that cross between the two are adjusted here.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "src/tutee/commands/demo/photos/CREDITS.md")
LANGUAGES = {".py": "python", ".sh": "sh"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the Markdown files from outside docs/, and a page that shows each example."""
    for name in PAGES:
        content = (ROOT / name).read_text(encoding="utf-8")
        files.append(File.generated(config, name, content=content))
    for example in sorted((ROOT / "examples").iterdir()):
        if example.suffix in LANGUAGES:
            files.append(File.generated(config, f"examples/{example.name}.md", content=_listing(example)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point the links that enter or leave docs/ at the site's own pages."""
    markdown = re.sub(r"\]\((docs/|\.\./)", "](", markdown)
    return re.sub(r"\]\((examples/[^)]+)\)", r"](\1.md)", markdown)


def _listing(example: Path) -> str:
    code = example.read_text(encoding="utf-8")
    return f"# examples/{example.name}\n\n````{LANGUAGES[example.suffix]}\n{code}````\n"
