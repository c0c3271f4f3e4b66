"""One-file HTML pages. Every value is escaped, and a page may load nothing and run no script but its own."""

import secrets
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hybridlink.utils.files import write_text


def write_page(path: Path, template: str, **values: Any) -> None:
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    write_text(path, pages.get_template(template).generate(nonce=secrets.token_hex(16), **values))
