"""As much of the Hugging Face Hub as its client needs to download, on the loopback interface."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "example/moe"
GATED = "example/gated"
_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _send(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        hub.num_requests += 1
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        name, action, revision, file = route.groups() if route else [None] * 4
        if name != NAME:
            code = "GatedRepo" if name == GATED else "RepoNotFound"
            return self._send(b"", 401, X_Error_Code=code)
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self._send(b"", 404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if action == "resolve":
            hub.asked.add(file)
            if file not in files:
                return self._send(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            if self.command == "GET":
                hub.sent.append(file)
            return self._send(files[file], X_Repo_Commit=commit, ETag=f'"{_hash(files[file])}"')
        if action == "tree":
            entries = [{"path": n, "size": len(d), "oid": _hash(d)} for n, d in files.items()]
            return self._send([entry | {"type": "file"} for entry in entries])
        return self._send(
            {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        )

    do_HEAD = do_GET


class MockHub(ThreadingHTTPServer):
    """Has one model, `NAME`."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches, self.commits = {}, {}
        self.num_requests, self.asked, self.sent = 0, set(), []
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not re.match(r"HF_|HUGGING|TRANSFORMERS_|\w+_PROXY$", name.upper())
        } | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files, branch="main"):
        self.branches[branch] = commit = _hash(repr(files).encode())
        self.commits[commit] = files

    def take_files(self):
        """Those that were asked for since the last call. Each must have been sent just once."""
        asked, sent, self.asked, self.sent = self.asked, self.sent, set(), []
        assert sorted(sent) == sorted(asked)
        return asked
