"""A loopback Hub: repos, commits, Git LFS (whole and in parts), downloads, datasets and collections."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "hf_mock"
OWNER = "owner"
PART_BYTES = 200_000
ETAG_TIMEOUT_SECONDS = 30
LICENSES = ("mit", "apache-2.0", "cc-by-4.0", "cc-by-sa-4.0", "eupl-1.2", "llama3.2", "other")
PIPELINE_TAGS = ("text-generation", "text-classification", "token-classification")
REPO = r"([^/]+/[^/]+)"


class MockHubError(Exception):
    def __init__(self, status, code="", **body):
        self.reply = status, {"error": code} | body, {"X-Error-Code": code}


@dataclass
class MockRepo:
    private: bool = False
    files: dict = field(default_factory=dict)
    commits: int = 0
    branches: dict = field(default_factory=dict)
    message: str = ""

    @property
    def sha(self):
        return hashlib.sha1(repr((self.commits, sorted(self.files.items()))).encode()).hexdigest()


def is_large(path):
    return path.endswith((".safetensors", ".png"))


def hash_blob(path, content):
    if is_large(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def check_header(card):
    header = yaml.safe_load(card.split("---\n")[1]) or {} if card.startswith("---") else {}
    problems = {
        "null in metadata": None in header.values(),
        '"license" is not allowed': header.get("license", "mit") not in LICENSES,
        '"pipeline_tag" is not allowed': header.get("pipeline_tag", "text-generation") not in PIPELINE_TAGS,
        '"tags" must be strings': not all(isinstance(tag, str) for tag in header.get("tags", [])),
        '"datasets" is not valid': not all(
            re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) for name in header.get("datasets", [])
        ),
    }
    if matches := [{"message": message} for message, holds in problems.items() if holds]:
        raise MockHubError(400, errors=matches)


class MockHubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.objects = {}
        self.parts = {}
        self.collections = {}
        self.requests = []
        # Path pattern to a status, or to "drop" for a closed connection.
        self.faults = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")} | {
            "HF_HUB_DISABLE_XET": "1",
            # httpcore2 overflows on a huge inherited value.
            "HF_HUB_ETAG_TIMEOUT": str(ETAG_TIMEOUT_SECONDS),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "DISABLE_SAFETENSORS_CONVERSION": "1",
        }


class MockHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command.replace('HEAD', 'GET')} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        fault = next((fault for pattern, fault in self.server.faults.items() if re.search(pattern, request)), None)
        if fault == "drop":
            return
        try:
            if fault:
                raise MockHubError(fault, error=f"The server's own words for {fault}")
            matches = next(
                ((route, match) for pattern, route in ROUTES if (match := re.fullmatch(pattern, request))), None
            )
            if matches is None:
                raise MockHubError(404)
            reply = matches[0](self, *matches[1].groups())
        except MockHubError as refusal:
            reply = refusal.reply
        status, content, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = respond

    @property
    def sent(self):
        return json.loads(self.body)

    def may_write(self, name):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise MockHubError(401)
        if name.split("/")[0] != OWNER:
            raise MockHubError(403)

    def repo(self, name, revision="main"):
        if name not in self.server.repos:
            raise MockHubError(404, "RepoNotFound")
        if self.server.repos[name].private:
            self.may_write(name)
        repo = self.server.repos[name]
        for existing, branch in ({"main": repo} | repo.branches).items():
            if revision in (existing, branch.sha):
                return branch
        if re.fullmatch("[0-9a-f]{40}", revision):
            return repo
        raise MockHubError(404, "RevisionNotFound")

    def branch(self, name, branch):
        self.may_write(name)
        repo = self.repo(name)
        if branch in {"main", *repo.branches}:
            raise MockHubError(409)
        repo.branches[branch] = MockRepo(repo.private, dict(repo.files), repo.commits)
        return {}

    def whoami(self):
        return {"name": OWNER}

    def create(self):
        name = f"{self.sent['organization'] or OWNER}/{self.sent['name']}"
        self.may_write(name)
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(
            name, MockRepo(self.sent.get("visibility") == "private" or self.sent.get("private", False))
        )
        return status, {"url": f"{self.server.url}/{name}"}, {}

    def settings(self, name):
        self.may_write(name)
        self.repo(name).private = self.sent.get("visibility") == "private" or self.sent.get("private", False)
        return {}

    def info(self, name, revision):
        repo = self.repo(name, revision or "main")

        def sibling(path, data):
            stored = {"size": len(data), "sha256": hash_blob(path, data), "pointerSize": 130}
            return {"rfilename": path} | ({"lfs": stored} if is_large(path) else {"blobId": hash_blob(path, data)})

        return {
            "id": name,
            "sha": repo.sha,
            "private": repo.private,
            "siblings": [sibling(*file) for file in repo.files.items()],
        }

    def entries(self, name):
        files = self.repo(name).files
        directories = {path.rpartition("/")[0] for path in files} - {""}
        listed = [
            {"type": "file", "path": path, "size": len(data), "oid": hash_blob(path, data)}
            for path, data in files.items()
        ]
        return listed + [{"type": "directory", "path": path, "oid": "0" * 40} for path in directories]

    def tree(self, name, directory):
        deep = "recursive=true" in self.path.lower()
        inside = [
            entry for entry in self.entries(name) if entry["path"].startswith(f"{directory}/" if directory else "")
        ]
        if directory and not inside:
            raise MockHubError(404, "EntryNotFound")
        return [entry for entry in inside if deep or entry["path"].rpartition("/")[0] == (directory or "")]

    def paths_info(self, name):
        return [entry for entry in self.entries(name) if entry["path"] in unquote(self.body.decode())]

    def download(self, name, revision, path):
        repo = self.repo(name, revision)
        if path not in repo.files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha}
        content = repo.files[path]
        headers = {"X-Repo-Commit": repo.sha, "ETag": f'"{hash_blob(path, repo.files[path])}"'}
        if self.headers.get("If-None-Match") == headers["ETag"]:
            return 304, b"", headers
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers
        return 200, content, headers

    def validate(self):
        check_header(self.sent["content"])
        return {}

    def preupload(self, name, revision):
        self.may_write(name)
        files = self.repo(name, revision).files
        return {
            "files": [
                {"path": path, "uploadMode": "lfs" if is_large(path) else "regular", "shouldIgnore": False}
                | ({"oid": hash_blob(path, files[path])} if path in files else {})
                for path in (file["path"] for file in self.sent["files"])
            ]
        }

    def batch(self, name):
        self.may_write(name)

        def actions(oid, size):
            upload = {"href": f"{self.server.url}/lfs/{oid}"}
            if size > PART_BYTES:
                parts = range(1, -(-size // PART_BYTES) + 1)
                upload["header"] = {"chunk_size": str(PART_BYTES)} | {f"{n:05}": f"{upload['href']}/{n}" for n in parts}
            return {} if oid in self.server.objects else {"actions": {"upload": upload}}

        return {"transfer": "basic", "objects": [entry | actions(**entry) for entry in self.sent["objects"]]}

    def put_part(self, oid, number):
        self.server.parts[oid, int(number)] = self.body
        return 200, {}, {"ETag": number}

    def store(self, oid):
        complete = self.body
        if self.command == "POST":
            complete = b"".join(self.server.parts[oid, part["partNumber"]] for part in self.sent["parts"])
        if hashlib.sha256(complete).hexdigest() != oid:
            raise MockHubError(400)
        self.server.objects[oid] = complete
        return {}

    def commit(self, name, revision):
        self.may_write(name)
        repo = self.repo(name, revision)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            match line["key"]:
                case "header" if value.get("parentCommit", repo.sha) != repo.sha:
                    raise MockHubError(412)
                case "header":
                    repo.message = value["summary"]
                case "file":
                    if value["path"] == "README.md":
                        check_header(base64.b64decode(value["content"]).decode())
                    repo.files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    repo.files[value["path"]] = self.server.objects[value["oid"]]
                case "deletedFile":
                    del repo.files[value["path"]]
        repo.commits += 1
        return {"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}

    def create_collection(self):
        slug = f"{self.sent['namespace']}/{self.sent['title']}-0123"
        self.may_write(slug)
        if slug in self.server.collections:
            raise MockHubError(409, slug=slug)
        self.server.collections[slug] = self.sent | {"models": []}
        return self.collection(slug)

    def collection(self, slug):
        stored = self.server.collections[slug]
        if self.command == "PATCH":
            stored.update(self.sent)
        fixed = {"owner": {"name": OWNER}, "items": [], "lastUpdated": "2026-01-01T00:00:00.000Z", "position": 0}
        described = {
            "slug": slug,
            "title": stored["title"],
            "private": stored["private"],
            "theme": "",
            "upvotes": 0,
        } | fixed
        return {"data": described} if self.command == "PATCH" else described

    def add_item(self, slug):
        models = self.server.collections[slug]["models"]
        if self.sent["item"]["id"] in models:
            raise MockHubError(409)
        models.append(self.sent["item"]["id"])
        return self.collection(slug)


API = rf"/api/(?:models|datasets)/{REPO}"
ROUTES = [
    ("GET /api/whoami-v2", MockHubHandler.whoami),
    ("POST /api/repos/create", MockHubHandler.create),
    ("POST /api/validate-yaml", MockHubHandler.validate),
    (f"PUT {API}/settings", MockHubHandler.settings),
    (f"GET {API}(?:/revision/([^/]+))?", MockHubHandler.info),
    (f"GET {API}/tree/[^/]+(?:/(.+))?", MockHubHandler.tree),
    (f"POST {API}/paths-info/[^/]+", MockHubHandler.paths_info),
    (f"POST {API}/preupload/([^/]+)", MockHubHandler.preupload),
    (f"POST {API}/branch/([^/]+)", MockHubHandler.branch),
    (f"POST {API}/commit/([^/]+)", MockHubHandler.commit),
    (rf"POST /{REPO}\.git/info/lfs/objects/batch", MockHubHandler.batch),
    (r"PUT /lfs/(\w+)/(\d+)", MockHubHandler.put_part),
    (r"(?:PUT|POST) /lfs/(\w+)", MockHubHandler.store),
    (f"GET (?:/datasets)?/{REPO}/resolve/([^/]+)/(.+)", MockHubHandler.download),
    ("POST /api/collections", MockHubHandler.create_collection),
    (f"(?:GET|PATCH) /api/collections/{REPO}", MockHubHandler.collection),
    (f"POST /api/collections/{REPO}/items", MockHubHandler.add_item),
]
