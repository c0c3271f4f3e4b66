import json

import pytest

from tests.support.tiny import write_rows


@pytest.fixture
def convert(cli, tmp_path):
    def run(rows, *options, ok=True, form="paper"):
        options = ("--format", form, *options) if form else options
        printed = cli("data", "convert", *options, write_rows(tmp_path / "in.jsonl", rows), ok=ok)
        return [json.loads(line) for line in printed.splitlines()] if ok else printed

    return run
