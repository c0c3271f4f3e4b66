"""Each page is one HTML file. Every value is escaped, and a page may load nothing and run no script but its own."""

import secrets
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hybridlink.utils.files import write_text
from hybridlink.utils.outputs import check_files

_SIGNATURE = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'nonce-"  # See base.html.


def check_page(path: Path, overwrite: bool) -> None:
    """A page may replace an earlier page of ours, and any other file only with `overwrite`."""
    check_files([path], overwrite or (path.is_file() and _SIGNATURE in path.read_bytes()[:1024]))


def write_page(path: Path, template: str, **values: Any) -> None:
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    write_text(path, pages.get_template(template).generate(nonce=secrets.token_hex(16), **values))
