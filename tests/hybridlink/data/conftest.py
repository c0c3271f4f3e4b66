import json
import logging

import pytest

from hybridlink.utils.console import log
from tests.support.tiny import write_rows


@pytest.fixture
def convert(cli, tmp_path):
    def run(rows, *options, ok=True):
        printed = cli("data", "convert", *options, write_rows(tmp_path / "in.jsonl", rows), ok=ok)
        return [json.loads(line) for line in printed.splitlines()] if ok else printed

    return run


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return caplog
