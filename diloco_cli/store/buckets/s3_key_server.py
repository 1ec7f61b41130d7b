"""Hands tensorstore the keys that botocore renews.

tensorstore reads variables and profiles once, and knows no single sign-on. It does keep asking the kind of endpoint
that Amazon's containers have, so each process that needs one runs its own, on loopback and behind a secret.
"""

import atexit
import contextlib
import datetime
import hmac
import json
import os
import secrets
import tempfile
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from diloco_cli.store.buckets.s3_keys import KeySource

# tensorstore asks again five minutes before the expiry that it was told. With an earlier one it would never ask again.
_STATED_LIFETIME = datetime.timedelta(minutes=5, seconds=3)


def serve_keys() -> dict[str, str]:
    """Starts an endpoint that lasts as long as this process, and returns tensorstore's `aws_credentials` for it."""
    server = _KeyServer()
    threading.Thread(target=server.serve_forever, args=(None,), name="s3-keys", daemon=True).start()
    descriptor, secret_file = tempfile.mkstemp(prefix="diloco-")  # only this user can read it
    with os.fdopen(descriptor, "w") as file:
        file.write(server.secret)
    atexit.register(Path(secret_file).unlink, missing_ok=True)
    return {"type": "ecs", "endpoint": f"http://127.0.0.1:{server.server_port}/keys", "auth_token_file": secret_file}


class _KeyServer(ThreadingHTTPServer):
    request_queue_size = 1024  # a checkpoint asks once for each of its arrays, all at once

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = secrets.token_hex(32)
        self.source = KeySource()


class _Handler(BaseHTTPRequestHandler):
    server: _KeyServer

    def do_GET(self) -> None:
        offered = self.headers.get("Authorization", "")
        if hmac.compare_digest(offered.encode(), self.server.secret.encode()):
            with contextlib.suppress(PermissionError):
                self._send_keys()
                return
        self.send_error(HTTPStatus.FORBIDDEN)

    def log_message(self, *_: object) -> None:
        """Logs nothing, since the requests are a detail of each checkpoint."""

    def _send_keys(self) -> None:
        keys = self.server.source.current()
        expiry = datetime.datetime.now(datetime.UTC) + _STATED_LIFETIME
        answer = {
            "AccessKeyId": keys.access_key,
            "SecretAccessKey": keys.secret_key,
            "Token": keys.token or "",
            "Expiration": expiry.strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        content = json.dumps(answer).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
