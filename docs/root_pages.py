"""An MkDocs hook that adds the pages which live outside docs/ to the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
NAMES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "LICENSE": "LICENSE.txt",
    **{readme: f"{readme.parent.name}.md" for readme in ROOT.glob("[a-z]*/README.md")},
}
SOURCES = {name: source for source, name in NAMES.items()}
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, name in NAMES.items():
        files.append(File.generated(config, name, abs_src_path=str(source)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Change each link from where its target is in the repository to where it is in the site."""
    source = SOURCES.get(page.file.src_uri, DOCS / page.file.src_uri)

    def in_site(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        if target.is_relative_to(DOCS):
            return target.relative_to(DOCS).as_posix()
        return NAMES.get(target, link[0])

    return RELATIVE_LINK.sub(in_site, markdown)
