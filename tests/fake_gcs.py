"""A Cloud Storage bucket on loopback, for the real clients: gcsfs, TensorStore and Google's own.

An object is written whole. Whatever could append, copy or rename is refused, and recorded.
"""

import base64
import email
import itertools
import json
import os
import re
import threading
import urllib.parse

import google_crc32c

from tests.loopback import Handler, LoopbackServer

_ROUTE = re.compile(r"(?:/download|/upload)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]*))?/?")


class FakeBucket(LoopbackServer):
    url = "gs://bucket"

    def __init__(self):
        super().__init__(_Handler)
        self.objects, self.generations, self.uploads = {}, {}, {}
        self.refused, self.writes = [], []
        self.counter, self.lock = itertools.count(1), threading.RLock()
        self.address = f"http://127.0.0.1:{self.server_port}"

    @property
    def environment(self):
        """Points every client here, and keeps each from looking for credentials elsewhere."""
        return os.environ | {
            "STORAGE_EMULATOR_HOST": self.address,
            "TENSORSTORE_GCS_HTTP_URL": self.address,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
            "GCE_METADATA_HOST": f"127.0.0.1:{self.server_port}",
            "GCE_METADATA_ROOT": f"127.0.0.1:{self.server_port}",
            "GCE_METADATA_IP": f"127.0.0.1:{self.server_port}",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "FSSPEC_GCS": '{"token": "anon"}',
        }

    def put(self, name, contents):
        with self.lock:
            self.objects[name], self.generations[name] = contents, next(self.counter)
            self.writes.append(name)
        return f"{self.url}/{name}"

    def names(self, prefix):
        with self.lock:
            return sorted(name for name in self.objects if name.startswith(prefix))

    def describe(self, name):
        checksum = google_crc32c.Checksum(self.objects[name]).digest()
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(self.objects[name])),
            "generation": str(self.generations[name]),
            "crc32c": base64.b64encode(checksum).decode(),
            "timeCreated": "2026-01-01T00:00:00.000Z",
            "updated": "2026-01-01T00:00:00.000Z",
        }


class _Handler(Handler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            raise ConnectionError
        with self.server.lock:
            status, body, *headers = self._route(url.path)
        if status >= 400:
            body = {"error": {"code": status, "message": body}}
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(payload)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def _route(self, path):
        if path.startswith("/batch/"):
            return self._delete_many()
        if found := _ROUTE.fullmatch(path):
            name = urllib.parse.unquote(found[3] or "")
            if found[1] != "bucket":
                return 401, "This caller has no access to that bucket."
            if path.startswith("/upload/"):
                return self._upload()
            if self.command == "GET" and not name:
                return 200, self._list() if found[2] else {"name": "bucket"}
            if self.command in ("GET", "DELETE"):
                return self._object(name)
        if not path.startswith("/computeMetadata") and path != "/":
            self.server.refused.append(f"{self.command} {path}")
        return 400, "Not supported."

    def _object(self, name):
        server = self.server
        if name not in server.objects:
            return 404, "No such object."
        if unmet := self._unmet_condition(name):
            return unmet
        if self.command == "DELETE":
            del server.objects[name], server.generations[name]
            return 204, b""
        if self.query.get("alt") != "media":
            return 200, server.describe(name)
        contents, generation = server.objects[name], ("x-goog-generation", server.generations[name])
        if "Range" not in self.headers:
            return 200, contents, generation
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        span = (
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        )
        start, stop, _ = span.indices(len(contents))
        if start >= len(contents):
            return 416, "The requested range cannot be satisfied: not satisfiable."
        where = "Content-Range", f"bytes {start}-{stop - 1}/{len(contents)}"
        return 206, contents[span], generation, where

    def _unmet_condition(self, name):
        generation = str(self.server.generations.get(name, 0))
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, "The generation differs."
        return (304, b"") if self.query.get("ifGenerationNotMatch") == generation else None

    def _list(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in self.server.names(prefix):
            if (
                not self.query.get("startOffset", "")
                <= name
                < self.query.get("endOffset", "\uffff")
            ):
                continue
            head, slash, tail = name.removeprefix(prefix).partition("/")
            if self.query.get("delimiter") and slash:
                folders.add(f"{prefix}{head}/")
                if tail or not self.query.get("includeTrailingDelimiter"):
                    continue
            items.append(self.server.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _upload(self):
        server, name, contents = self.server, self.query.get("name"), self.body
        if "upload_id" in self.query:
            name, received = server.uploads[self.query["upload_id"]]
            received += contents
            if self.headers["Content-Range"].rpartition("/")[2] != str(len(received)):
                return 308, b"", ("Range", f"bytes=0-{len(received) - 1}")
            contents = bytes(received)
        elif self.query["uploadType"] == "resumable":
            number = str(next(server.counter))
            server.uploads[number] = name or json.loads(contents)["name"], bytearray()
            place = f"{server.address}/upload/storage/v1/b/bucket/o?upload_id={number}"
            return 200, b"", ("Location", place)
        elif self.query["uploadType"] == "multipart":
            _, described, contents, _ = contents.split(b"--" + self._boundary())
            name = json.loads(described[described.index(b"{") :])["name"]
            contents = re.split(rb"\r?\n\r?\n", contents, maxsplit=1)[1][:-1]
        if unmet := self._unmet_condition(name):
            return unmet
        server.put(name, contents)
        return 200, server.describe(name)

    def _delete_many(self):
        replies = []
        for number, name in re.findall(r"(?s)Content-ID: <(.*?)>.*?/o/(\S+)", self.body.decode()):
            status = self._forget(urllib.parse.unquote(name.partition("?")[0]))
            replies.append(f"--end\nContent-ID: <response-{number}>\n\nHTTP/1.1 {status}\n\n")
        kind = "Content-Type", "multipart/mixed; boundary=end"
        return 200, f"{''.join(replies)}--end--".encode(), kind

    def _forget(self, name):
        self.server.generations.pop(name, None)
        return "404 Not Found" if self.server.objects.pop(name, None) is None else "204 No Content"

    def _boundary(self):
        header = email.message_from_string(f"Content-Type: {self.headers['Content-Type']}")
        return header.get_boundary().encode()
