"""An object store on loopback that speaks Cloud Storage's JSON API. It cannot rename, append or lock."""

import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"
_ROUTE = re.compile(rf"/(?:upload/|download/)?storage/v1/b/{BUCKET}(/o)?/?([^/]*)")
_WHEN = "2026-01-01T00:00:00.000Z"


class Store(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.lock = {}, {}, threading.Lock()
        self.generations = itertools.count(1)
        self.writes, self.refused = [], []
        self.forbids = lambda request: False
        self.ignores = lambda request: False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self):
        """Points gcsfs and tensorstore here, with no credentials."""
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_HTTP_URL": url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "NO_GCE_CHECK": "true",
        }

    def events(self):
        segments = [body for name, (_, body) in list(self.objects.items()) if name.endswith(".jsonl")]
        return sorted((json.loads(line) for body in segments for line in body.splitlines()), key=lambda e: e["time"])

    def handle_error(self, *_):
        """Its clients get killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        url, store = urlsplit(self.path), self.server
        self.query, route = dict(parse_qsl(url.query)), _ROUTE.fullmatch(url.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if store.ignores(self):
            self.rfile.read(1)  # until the client gives up
            self.close_connection = True
            return
        with store.lock:
            if store.forbids(self):
                code, content, headers = self.error(403)
            elif (named := re.search("/storage/v1/b/([^/]+)", url.path)) and named[1] != BUCKET:
                code, content, headers = self.error(404)
            elif not route:
                store.refused.append(f"{self.command} {self.path}")
                code, content, headers = 400, {"error": {"code": 400, "message": "not offered"}}, {}
            elif self.command in ("POST", "PUT"):
                code, content, headers = self.upload(body)
            elif route[2]:
                code, content, headers = self.of_object(unquote(route[2]))
            else:
                code, content, headers = 200, self.listing() if route[1] else {"name": BUCKET}, {}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(code)
        for name, value in ({"Content-Length": len(content), "Content-Type": "application/json"} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass

    def about(self, name):
        generation, body = self.server.objects[name]
        times = {"updated": _WHEN, "timeCreated": _WHEN}
        return (
            {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": str(len(body))}
            | times
            | {"generation": str(generation)}
        )

    def error(self, code):
        return code, {"error": {"code": code, "message": f"code {code}"}}, {}

    def is_expected(self, name):
        generation = str(self.server.objects.get(name, [0])[0])
        return self.query.get("ifGenerationMatch", generation) == generation

    def listing(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        first, end = self.query.get("startOffset", ""), self.query.get("endOffset", "\U0010ffff")
        names = sorted(name for name in self.server.objects if name.startswith(prefix) and first <= name < end)
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        prefixes = sorted({prefix + name[len(prefix) :].partition(delimiter)[0] + delimiter for name in deeper})
        return {"items": [self.about(name) for name in names if name not in deeper], "prefixes": prefixes}

    def of_object(self, name):
        if name not in self.server.objects:
            return self.error(404)
        if not self.is_expected(name):
            return self.error(412)
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        generation, body = self.server.objects[name]
        if self.query.get("ifGenerationNotMatch") == str(generation):
            return 304, b"", {}
        if self.query.get("alt") != "media":
            return 200, self.about(name), {}
        headers = {"x-goog-generation": generation, "Content-Type": "application/octet-stream"}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, body, headers
        start, part = int(wanted[1]), body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
        if start >= len(body):
            return 416, b"The requested range cannot be satisfied.", {"Content-Range": f"bytes */{len(body)}"}
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(body)}"}

    def upload(self, body):
        uploads, name = self.server.uploads, self.query.get("name")
        if "upload_id" in self.query:
            name, self.query, so_far = uploads[identity := self.query["upload_id"]]
            body = so_far + body
            if self.headers.get("Content-Range", "").endswith("*"):
                uploads[identity] = name, self.query, body
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        elif self.query["uploadType"] == "resumable":
            uploads[identity := str(len(uploads))] = name or json.loads(body)["name"], self.query, b""
            return (
                200,
                {},
                {"Location": f"http://{self.headers['Host']}/upload/storage/v1/b/{BUCKET}/o?upload_id={identity}"},
            )
        elif self.query["uploadType"] == "multipart":
            boundary = self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            parts = re.fullmatch(
                rb"--%s.*?\n\r?\n(.*?)\n--%s.*?\n\r?\n(.*)\n--%s--\s*" % ((boundary,) * 3), body, re.DOTALL
            )
            name, body = json.loads(parts[1])["name"], parts[2]
        if not self.is_expected(name):
            return self.error(412)
        self.server.objects[name] = next(self.server.generations), body
        self.server.writes.append((name, time.monotonic()))
        return 200, self.about(name), {}
