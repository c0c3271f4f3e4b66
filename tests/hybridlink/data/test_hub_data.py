import gzip
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import mock_hub

CARD = """---
configs:
- {config_name: easy, data_files: [{split: train, path: easy/a.jsonl}, {split: test, path: easy/b.jsonl}]}
- {config_name: hard, data_files: [{split: test, path: hard/c.jsonl}]}
---
"""
# The Hub's libraries read their address on import, so one new process tries every case.
READ = """
import json, sys
from hybridlink.data.io.readers import read_rows
for arguments in json.loads(sys.argv[1]):
    try:
        print(json.dumps([row.values["answer"] for row in read_rows(*arguments)]))
    except ValueError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


class DataSets(mock_hub.Handler):
    def route(self):
        if "me/gated" in self.path:
            return self.reply({"error": "Restricted"}, 403, {"X-Error-Code": "GatedRepo"})
        if not self.path.startswith(("/datasets/", "/api/datasets/")):
            return self.reply({}, 404)
        self.query = self.path.partition("?")[2]
        self.path = self.path.replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        return super().route()

    do_GET = do_HEAD = do_POST = route

    def on_tree(self, rest):
        folder = rest.partition("/")[2].replace("%2F", "/")
        files = {path: data for path, data in self.repository.files.items() if path.startswith(folder)}
        entries = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
        if not folder and not re.search("recursive=true", self.query, re.IGNORECASE):
            entries = [entry for entry in entries if "/" not in entry["path"]]
            entries += [{"type": "directory", "path": name, "oid": "0"} for name in ("easy", "hard")]
        self.reply(entries)

    def on_resolve(self, rest):
        if rest.partition("/")[2] not in self.repository.files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.repository.commit})
        return super().on_resolve(rest)


@pytest.fixture
def read(tmp_path):
    files = {f"{name}.jsonl": json.dumps({"Question": "Q", "Answer": name}).encode() for name in ("easy/a", "easy/b")}
    files |= {"hard/c.jsonl": b'{"question": "Q", "answer": "c"}', "README.md": CARD.encode()}
    files["mine.csv.gz"] = gzip.compress(b"question;answer\nQ;007\n")
    with mock_hub.mock_hub(tmp_path) as hub:
        hub.RequestHandlerClass = DataSets
        hub.repositories["me/sums"] = mock_hub.Repository(False, files)
        # `datasets` also calls a second host, named after the first. As a proxy, the mock gets those calls too.
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= hub.env | {"HTTP_PROXY": hub.url, "HTTPS_PROXY": hub.url, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

        def run(*cases):
            command = [sys.executable, "-c", READ, json.dumps(cases)]
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stderr[-3000:]
            return [json.loads(line) for line in done.stdout.splitlines()]

        yield run


def test_files_and_data_sets_on_the_hub(read):
    found = {
        ("hf://datasets/me/sums/mine.csv.gz",): ["007"],
        ("me/sums", "easy", "test"): ["easy/b"],
        ("me/sums", "easy", "train+test"): ["easy/a", "easy/b"],
        ("hf://datasets/me/sums", "hard"): ["c"],
    }
    refused = {
        ("me/sums", "easy"): "give a `split`; it has train, test",
        ("me/sums",): "'easy', 'hard'",
        ("me/sums", "hard", "dev"): 'Unknown split "dev"',
        ("me/nothing",): "no such file here, and the Hub does not give it",
        ("me/gated",): "accept its terms at https://huggingface.co/datasets/me/gated",
        ("hf://datasets/me/gated/a.csv",): "accept its terms at https://huggingface.co/datasets/me/gated",
        ("hf://datasets/me/sums/other.csv",): "Entry Not Found",
        ("me/typo.jsonl",): "me/typo.jsonl: No such file",
        ("hf://datasets/me/sums/mine.csv.gz", None, "test"): "not for a file",
    }
    results = read(*found, *refused)
    assert results[: len(found)] == list(found.values())
    for result, message in zip(results[len(found) :], refused.values(), strict=True):
        assert result.startswith("InputError: ") and message in result and "\n" not in result
