"""Brings the README, CONTRIBUTING.md, CHANGELOG.md and the examples into the MkDocs site.

Links are written to work in the repository. This points them at the site's pages.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
# For each file outside docs/, its page in the site.
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "examples/README.md": "examples/index.md"}
PAGES["CHANGELOG.md"] = "changelog.md"
PAGES |= {f"examples/{path.name}": f"examples/{path.stem}.md" for path in sorted(ROOT.glob("examples/*.py"))}
SOURCES = {page: source for source, page in PAGES.items()}


def on_files(files, config):
    for source, page in PAGES.items():
        text = (ROOT / source).read_text()
        content = f"# {source}\n\n````python\n{text}````\n" if source.endswith(".py") else text
        files.append(File.generated(config, page, content=content))
    return files


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri

    def in_site(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(SOURCES.get(here, f"docs/{here}")), link[0]))
        return posixpath.relpath(PAGES.get(target, target.removeprefix("docs/")), posixpath.dirname(here) or ".")

    return re.sub(r"(?<=\]\()[\w./-]+\.\w+(?=[#)])", in_site, markdown)
