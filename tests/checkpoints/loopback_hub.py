"""A model hub on loopback, with as much of the real one's interface as its client needs for downloads."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

GATED = "Access to this model is restricted and you are not in the authorized list."
_REPO = r"(?P<repo>[^/]+(?:/[^/]+)??)"
_ROUTES = {
    "tree": re.compile(rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)"),
    "info": re.compile(rf"/api/models/{_REPO}(?:/revision/(?P<revision>[^/]+))?"),
    "file": re.compile(rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)"),
}


class Hub(ThreadingHTTPServer):
    """`fault(kind, file)` may give a status to answer with, where `kind` is "info", "tree" or "file"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.commits, self.gated = {}, {}, set()
        self.sent = {}  # how many bytes of each file
        self.fault = lambda kind, file: None

    def push(self, repo, folder, branch="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        sha = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[sha] = files
        self.branches.setdefault(repo, {}).update({branch: sha, sha: sha})
        return sha


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        found = [(kind, match) for kind, route in _ROUTES.items() if (match := route.fullmatch(path))]
        if not found:
            return self.answer(404)
        kind, match = found[0]
        repo, revision = match["repo"], unquote(match["revision"] or "main")
        name = unquote(match["file"]) if kind == "file" else None
        if status := hub.fault(kind, name):
            return self.answer(status)
        if repo not in hub.branches:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if not (sha := hub.branches[repo].get(revision)):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[sha]
        if kind == "info":
            info = {"id": repo, "sha": sha, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, body=json.dumps(info).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": key, "size": len(data), "oid": _oid(data)} for key, data in files.items()]
            return self.answer(200, body=json.dumps(tree).encode())
        if repo in hub.gated:
            return self.answer(403, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        status, data, headers = 200, files[name], {"X-Repo-Commit": sha, "ETag": f'"{_oid(files[name])}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, last = int(part[1]), min(int(part[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + len(data)
        return self.answer(status, headers, data)

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _oid(data):
    return hashlib.sha1(data).hexdigest()
