"""A webhook on loopback."""

import contextlib
import http.server
import json
import threading

SECRET = "hush-hush"


class Endpoint(contextlib.AbstractContextManager):
    """Answers with each of the `statuses` in turn, and then with 200. For None, it says nothing until `wake`."""

    def __init__(self, *statuses):
        self.texts, awake, statuses = [], threading.Event(), iter(statuses)
        endpoint = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                assert (list(body), self.headers["Content-Type"]) == (["text"], "application/json")
                if (status := next(statuses, 200)) is None:
                    awake.wait()
                elif status == 200:
                    endpoint.texts.append(body["text"])
                self.send_response(status or 200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._awake, self._server = awake, http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/services/{SECRET}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def wake(self):
        self._awake.set()

    def __exit__(self, *_):
        self.wake()
        self._server.shutdown()
        self._server.server_close()
