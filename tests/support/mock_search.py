"""This serves Tavily's /search and Search-R1's /retrieve on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "tvly-key-of-the-mock-5c1e"
PAGES = [("Oslo", "Oslo is the capital\nof Norway."), ("Bergen", "Bergen is wet."), ("Fjord", "A fjord is an inlet.")]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.logins.append(login := self.headers.get("Authorization"))
        with suppress(OSError):  # The client may have given up.
            if self.server.script:
                self.server.script.pop(0)(self)
            elif self.path == "/retrieve":
                hits = [{"id": title, "contents": f'"{title}"\n{text}'} for title, text in PAGES[: request["topk"]]]
                hits = [{"document": hit, "score": 0.5} for hit in hits] if request.get("return_scores") else hits
                self.reply(200, {"result": [hits for _ in request["queries"]]})
            elif login != f"Bearer {KEY}":
                self.reply(401, {"detail": {"error": f"Unauthorized: {login}"}})
            elif len(request["query"]) not in range(2, 401):
                self.reply(400, {"detail": {"error": "Query is too short or too long."}})
            else:
                pages = [{"title": title, "url": "", "content": text, "score": 0.5} for title, text in PAGES]
                self.reply(200, {"query": request["query"], "results": pages[: request["max_results"]]})

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def replies(status, body="", headers=()):
    return lambda handler: handler.reply(status, body, headers)


@contextmanager
def serve():
    """The functions in the server's `script` answer the next requests, one each."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.closing = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.requests, server.logins, server.script = [], [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
