"""An MkDocs hook that adds the pages which live outside docs/ to the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
PAGES = {
    DOCS.parent / "README.md": "index.md",
    DOCS.parent / "CHANGELOG.md": "changelog.md",
    DOCS.parent / "LICENSE": "LICENSE.txt",
    DOCS.parent / "example_project" / "README.md": "example-project.md",
}
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, name in PAGES.items():
        files.append(File.generated(config, name, content=with_site_links(source)))
    return files


def with_site_links(source: Path) -> str:
    """Return a page's text, with each link changed to where its target is in the site."""

    def in_site(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        return PAGES.get(target) or target.relative_to(DOCS).as_posix()

    return RELATIVE_LINK.sub(in_site, source.read_text(encoding="utf-8"))
