"""An in-memory mock, on loopback, of the parts of Cloud Storage's JSON API that gcsfs and TensorStore use.

gcp-storage-emulator ignores generation preconditions, on which TensorStore's commits depend.
"""

import contextlib
import itertools
import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit


@contextlib.contextmanager
def serve_mock_bucket():
    """Yields the objects by name, and an environment that directs all Google clients here, also for credentials.

    On exit it asserts Cloud Storage's limit of one write per second to an object, except for Orbax's own files.
    """
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.generations, server.generation_counter = {}, {}, itertools.count(1)
        server.write_times, server.rate_limited_names = {}, []
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        environment = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host)
        environment |= dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}")
        environment |= {"NO_GCE_CHECK": "true", "FSSPEC_GCS_TOKEN": "anon", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none"}
        environment |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "GOOGLE_APPLICATION_CREDENTIALS": "no such file"}
        try:
            yield server.objects, environment
        finally:
            server.shutdown()
        assert not [name for name in server.rate_limited_names if "/checkpoints/" not in name]


class _Handler(BaseHTTPRequestHandler):
    def route_request(self):
        url, objects = urlsplit(self.path), self.server.objects
        query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = query.get("name") or unquote(url.path.partition("/o/")[2])
        generation = str(self.server.generations[name]) if name in objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            self.send_content(412)
        elif url.path.startswith("/upload"):
            self.handle_upload(name, query, body)
        elif url.path.rstrip("/").endswith("/o"):
            self.send_content(200, self.list_objects(query.get("prefix", ""), query.get("delimiter")))
        elif not name:
            self.send_content(200 if "/b/" in url.path else 404, {"name": "bucket"})
        elif name not in objects:
            self.send_content(404)
        elif self.command == "DELETE":
            del objects[name]
            self.send_content(200)
        elif query.get("ifGenerationNotMatch") == generation:
            self.send_content(304, b"")
        elif query.get("alt") == "media":
            self.handle_download(objects[name], {"x-goog-generation": generation, "x-goog-metageneration": "1"})
        else:
            self.send_content(200, self.get_metadata(name))

    do_GET = do_POST = do_DELETE = route_request

    def handle_upload(self, name, query, body):
        if query["uploadType"] == "resumable":  # then the whole content follows in one request
            location = f"http://{self.headers['Host']}/upload?uploadType=media&name={quote(json.loads(body)['name'])}"
            return self.send_content(200, headers={"Location": location})
        if query["uploadType"] == "multipart":
            metadata, content = (part.split(b"\n\n", 1)[1] for part in body.split(b"\n--==0==")[:2])
            name, body = json.loads(metadata)["name"], content
        if time.monotonic() - self.server.write_times.get(name, -math.inf) < 1:
            self.server.rate_limited_names.append(name)
        self.server.write_times[name] = time.monotonic()
        self.server.objects[name], self.server.generations[name] = body, next(self.server.generation_counter)
        return self.send_content(200, self.get_metadata(name))

    def handle_download(self, content, headers):
        first_byte, _, last_byte = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        part = content[int(first_byte) : int(last_byte or len(content)) + 1]
        range_header = {"Content-Range": f"bytes {first_byte}-{int(first_byte) + len(part) - 1}/{len(content)}"}
        self.send_content(*((206, part, headers | range_header) if "Range" in self.headers else (200, part, headers)))

    def list_objects(self, prefix, delimiter):
        suffixes = [name.removeprefix(prefix) for name in sorted(self.server.objects) if name.startswith(prefix)]
        return {
            "kind": "storage#objects",
            "items": [self.get_metadata(prefix + suffix) for suffix in suffixes if not delimiter or "/" not in suffix],
            "prefixes": sorted(
                {f"{prefix}{suffix.partition('/')[0]}/" for suffix in suffixes if delimiter and "/" in suffix}
            ),
        }

    def get_metadata(self, name):
        size, generation = len(self.server.objects[name]), self.server.generations[name]
        return {"kind": "storage#object", "name": name, "size": str(size), "generation": str(generation)}

    def send_content(self, status, content=None, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content or {}).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
