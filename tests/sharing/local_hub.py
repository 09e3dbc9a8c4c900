"""The routes of the Hub that a push and a download use, served on loopback to the real client."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "token-of-the-tests"
OWNER = "tester"


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)

    @property
    def head(self):
        return hashlib.sha1(repr(self.messages).encode()).hexdigest()

    def edit(self, name, content):
        self.files[name] = content
        self.messages.append(f"Edit {name}")


class LocalHub:
    def __init__(self):
        self.repositories, self.large_files = {}, {}
        self.before_commit = lambda: None  # may return a status to refuse with
        self.routes = {
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": lambda body: (200, {}),
            "PUT /large/(?P<oid>.+)": self.store,
            "POST /api/models/{repo}/preupload/main": self.choose_modes,
            r"POST /{repo}\.git/info/lfs/objects/batch": self.offer_uploads,
            "POST /api/models/{repo}/commit/main": self.commit,
            "GET /api/models/{repo}(/revision/.+)?": self.describe,
            "GET /api/models/{repo}/tree/.+": self.list_files,
            "(GET|HEAD) /{repo}/resolve/[^/]+/(?P<file>.+)": self.download,
        }
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request, body, authorised):
        if request.startswith("POST") and not authorised:
            return 401, {"error": "Invalid credentials"}
        for route, action in self.routes.items():
            if match := re.fullmatch(route.replace("{repo}", r"(?P<name>[\w-]+/[\w-]+)"), request):
                if "name" in match.groupdict() and match["name"] not in self.repositories:
                    return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
                return action(body, **match.groupdict())
        return 404, {"error": f"Not served: {request}"}

    def create(self, body):
        asked = json.loads(body)
        name = f"{asked.get('organization') or OWNER}/{asked['name']}"
        new = Repository(private=bool(asked.get("private") or asked.get("visibility") == "private"))
        return 200 if self.repositories.setdefault(name, new) is new else 409, {"url": f"{self.url}/{name}"}

    def store(self, body, oid):
        self.large_files[oid] = body
        return 200, {}

    def choose_modes(self, body, name):
        paths = [each["path"] for each in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".pt")) else "regular" for path in paths}
        return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}

    def offer_uploads(self, body, name):
        objects = json.loads(body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.url}/large/{each['oid']}"}}
        return 200, {"objects": objects}

    def commit(self, body, name):
        repository = self.repositories[name]
        header, *changes = [json.loads(line)["value"] for line in body.splitlines()]
        if status := self.before_commit():
            return status, {"error": "The Hub is unwell"}
        if header.get("parentCommit", repository.head) != repository.head:
            return 412, {"error": "The branch has moved"}
        for change in changes:
            if "content" in change:
                repository.files[change["path"]] = base64.b64decode(change["content"])
            elif "oid" in change:
                repository.files[change["path"]] = self.large_files[change["oid"]]
            else:
                del repository.files[change["path"]]
        repository.messages.append(header["summary"])
        return 200, {"commitOid": repository.head, "commitUrl": f"{self.url}/{name}/commit/{repository.head}"}

    def describe(self, body, name):
        repository = self.repositories[name]
        siblings = [{"rfilename": file} for file in repository.files]
        return 200, {"id": name, "sha": repository.head, "private": repository.private, "siblings": siblings}

    def list_files(self, body, name):
        files = self.repositories[name].files.items()
        return 200, [{"type": "file", "path": path, "size": len(data), "oid": _digest(data)} for path, data in files]

    def download(self, body, name, file):
        repository = self.repositories[name]
        headers = {"X-Repo-Commit": repository.head}
        if file not in repository.files:
            return 404, {"error": "Entry not found"}, {**headers, "X-Error-Code": "EntryNotFound"}
        return 200, repository.files[file], {**headers, "ETag": f'"{_digest(repository.files[file])}"'}


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = f"{self.command} {unquote(self.path.partition('?')[0])}"
        status, answer, *headers = self.server.hub.answer(
            request, body, self.headers["Authorization"] == f"Bearer {TOKEN}"
        )
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in [("Content-Length", str(len(content))), *dict(*headers).items()]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *args):
        """Requests are not printed."""
