"""This mock serves as much of the Hugging Face Hub's HTTP interface as a push and a download need, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

TOKEN = "hf_token_of_the_mock"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        if path.startswith("/blobs/"):  # A signed address takes no token.
            self.server.blobs[path.removeprefix("/blobs/")] = self.body
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/(.*))?", path).groups()
        if name not in self.server.repositories:
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        self.name, self.repository = name, self.server.repositories[name]
        return getattr(self, f"on_{action or 'revision'}")(rest)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self, request):
        name = f"{request['organization'] or 'me'}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, Repository(request.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def on_revision(self, _):
        self.reply({"id": self.name, "sha": self.repository.commit, "private": self.repository.private})

    def on_tree(self, _):
        files = self.repository.files.items()
        self.reply([{"type": "file", "path": path, "size": len(data), "oid": _oid(data)} for path, data in files])

    def on_preupload(self, _):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def on_info(self, _):
        """Answer Git LFS's batch call."""
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        self.reply({"objects": objects})

    def on_commit(self, _):
        files = self.repository.files
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        commit = self.repository.commit
        self.reply({"commitUrl": f"{self.server.url}/{self.name}/commit/{commit}", "commitOid": commit})

    def on_resolve(self, rest):
        data = self.repository.files[rest.partition("/")[2]]
        self.reply(data, headers={"X-Repo-Commit": self.repository.commit, "ETag": _oid(data)})

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(home):
    """Yield the server. This process's client uses it, as does a new one under `env`, with a cache in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as settings:
        server.repositories, server.blobs, server.url = {}, {}, f"http://127.0.0.1:{server.server_port}"
        server.env = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        server.env |= {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "0"}
        for name, value in server.env.items():
            settings.setenv(name, value)
        # The client read its environment into these constants when it was imported.
        read = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_DISABLE_XET": True}
        read |= {"HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}"}
        for name, value in (read | {"HF_HUB_OFFLINE": False}).items():
            settings.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
