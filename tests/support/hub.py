"""A Hugging Face hub on loopback, with one repository whose branch can move and whose answers can fail."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

from diloco_cli.data import hub

REPOSITORY = "someone/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.is_out_for = lambda path: False
        self._monkeypatch = monkeypatch
        url = f"http://127.0.0.1:{self.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(cache)}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
        self.forget()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, folder):
        """Makes the folder's files the newest commit, and returns its name."""
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return commit

    def forget(self):
        """Has diloco know no more than a new process would."""
        self._monkeypatch.setattr(hub, "_commits", {})

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}/(resolve|tree)/(\w+)/?(.*)", path)
        if self.server.is_out_for(path):
            return self.answer(503)
        if not route:
            return self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        kind, revision, name = route.groups()
        commit = max(self.server.commits) if revision == "main" else revision
        files = self.server.commits[commit]
        headers = {"X-Repo-Commit": commit}
        if kind == "tree":
            listing = [{"type": "file", "path": key, "size": len(files[key]), "oid": _oid(files[key])} for key in files]
            return self.answer(200, json.dumps(listing).encode())
        if name not in files:
            return self.answer(404, **headers, **{"X-Error-Code": "EntryNotFound"})
        return self.answer(200, files[name], **headers, ETag=f'"{_oid(files[name])}"')

    do_HEAD = do_GET

    def answer(self, code, content=b"", **headers):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        """The tests have no use for a log."""


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
