"""A stand-in for the Hub: the part of its HTTP interface that huggingface_hub uses to download and to commit."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ORGANIZATIONS = {"team": "write", "audience": "read"}
"""The role that the user, "me", has in each."""


def fine_grained(kind, name, *permissions):
    scope = {"entity": {"type": kind, "name": name}, "permissions": ["repo.content.read", *permissions]}
    return {"role": "fineGrained", "fineGrained": {"global": ["discussion.write"], "scoped": [scope]}}


TOKENS = {
    "hf_writer": {"role": "write"},
    "hf_reader": {"role": "read"},
    "hf_fine_reader": fine_grained("user", "me"),
    "hf_fine_me": fine_grained("user", "me", "repo.write"),
    "hf_fine_team": fine_grained("org", "team", "repo.write"),
    "hf_fine_dog": fine_grained("model", "me/dog", "repo.write"),
    "hf_fine_dataset": fine_grained("dataset", "me/dog", "repo.write"),
}
WRITES_TO = {"hf_writer": ("me/", "team/"), "hf_fine_me": ("me/",), "hf_fine_team": ("team/",)}


@dataclass
class Repo:
    branches: dict[str, dict[str, bytes]] = field(default_factory=lambda: {"main": {}})
    gated: bool = False
    private: bool = False
    commits: int = 0

    def at(self, revision):
        """The commit and its files."""
        for branch, files in self.branches.items():
            commit = hashlib.sha1(b"".join(name.encode() + files[name] for name in sorted(files))).hexdigest()
            if revision in (branch, commit):
                return commit, files
        return None, None


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.downloads = []
        """The files that were sent whole."""

    def add(self, name, folder, branch="main", **options):
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.repos.setdefault(name, Repo(**options)).branches[branch] = files
        return files

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        role = TOKENS.get(token)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/whoami-v2":
            orgs = [{"name": name, "roleInOrg": rights} for name, rights in ORGANIZATIONS.items()]
            return self.answer({"name": "me", "orgs": orgs, "auth": {"accessToken": role}}, 200 if role else 401)
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            if not name.startswith(WRITES_TO.get(token, ())):
                return self.answer({}, 403)
            private = bool(request.get("private")) or request.get("visibility") == "private"
            self.server.repos.setdefault(name, Repo(private=private))
            return self.answer({"url": f"{self.server.url}/{name}"})

        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)(?:/(.+))?)?", path)
        repo = self.server.repos.get(match[1]) if match else None
        if repo is None or (repo.private and not role):
            return self.answer({}, 401, {"X-Error-Code": "RepoNotFound"})
        if self.command == "POST" or match[2] == "auth-check":
            if not (match[1].startswith(WRITES_TO.get(token, ())) or (token, match[1]) == ("hf_fine_dog", "me/dog")):
                return self.answer({}, 403)
            if match[2] == "auth-check":
                return self.answer({})
        commit, files = repo.at(match[3] or "main")
        if commit is None:
            return self.answer({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if match[2] == "resolve":
            if repo.gated and not role:
                return self.answer({}, 401, {"X-Error-Code": "GatedRepo"})
            return self.send_file(commit, files, match[4])
        return self.answer(self.api(match[2], match[1], repo, commit, files, body))

    do_HEAD = do_POST = do_GET

    def api(self, action, name, repo, commit, files, body):
        if action == "tree":
            return [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files.items()
            ]
        if action == "preupload":
            asked = json.loads(body)["files"]
            return {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in asked]}
        if action == "commit":
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del files[change["value"]["path"]]
            repo.commits += 1
            return {"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit}
        siblings = [{"rfilename": path, "size": len(content)} for path, content in files.items()]
        return {"id": name, "sha": commit, "siblings": siblings}

    def send_file(self, commit, files, path):
        if path not in files:
            return self.answer({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(files[path][int(wanted[1]) : int(wanted[2]) + 1], 206, headers)
        if self.command == "GET":
            self.server.downloads.append(path)
        return self.answer(files[path], 200, headers)

    def answer(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
