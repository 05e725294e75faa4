"""An MkDocs hook that copies every page's "Errors" table to the troubleshooting page."""

import re
from pathlib import Path


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri != "troubleshooting.md":
        return markdown
    for path in sorted(Path(config["docs_dir"]).glob("*.md")):
        text = path.read_text(encoding="utf-8")
        if errors := re.search(r"^## Errors\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE):
            title = text.partition("\n")[0].removeprefix("# ")
            table = errors[1].replace("](#", f"]({path.name}#")
            markdown += f"\n### [{title}]({path.name})\n{table}"
    return markdown
