"""This is an OpenAI-compatible chat endpoint on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from tests.support import mock_hub


class Handler(mock_hub.Handler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
        headers = {"Content-Type": "application/json", "Retry-After-Ms": 1}
        if request["model"] == "reasoner" and "temperature" in request:
            error = {"message": "Not supported with this model.", "param": "temperature", "code": "unsupported_value"}
            return self.reply({"error": error}, 400, headers)
        answer = self.server.answer(request["messages"][-1]["content"])
        if isinstance(answer, int):
            return self.reply({"error": {"message": f"refused {self.headers['Authorization']}"}}, answer, headers)
        choices = [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}]
        return self.reply(answer if isinstance(answer, bytes) else {"choices": choices}, headers=headers)


@contextmanager
def mock_judge(answer):
    """`answer` gets the prompt, and gives the reply's text, an HTTP status to fail with, or the bytes of a body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
