"""moto's S3 server on loopback, behind a proxy that logs requests and injects faults."""

import http.client
import logging
import re
import secrets
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

KEY, SECRET = "DUMMYACCESSKEY", "dummy/secret+key"
_EMPTY_PAGE = b"""<ListBucketResult>
<IsTruncated>true</IsTruncated><NextContinuationToken>first</NextContinuationToken></ListBucketResult>"""


@cache
def moto():
    """Its port and its state."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port, s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


class Request(NamedTuple):
    method: str
    key: str
    query: dict
    headers: dict
    body: bytes

    @property
    def size(self):
        return len(self.body)

    @property
    def changes(self):
        return self.method in ("PUT", "POST", "DELETE")


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def reply(self, status, headers, body, cut=False):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def relay(self):
        bucket, body, url = (
            self.server.bucket,
            self.rfile.read(int(self.headers["Content-Length"] or 0)),
            urlsplit(self.path),
        )
        key = unquote(url.path).removeprefix(f"/{bucket.name}").lstrip("/")
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() != "expect"}
        request = Request(self.command, key, parse_qs(url.query, keep_blank_values=True), headers, body)
        with bucket.lock:  # moto is not safe for threads, and a rule may look at the bucket
            bucket.log.append(request)
            fault = bucket.rule(request)
            if f"Credential={KEY}/" not in headers.get("authorization", ""):
                fault = (403, "InvalidAccessKeyId", f"No such key: {headers.get('authorization')}")
            path = re.sub("&?continuation-token=first", "", self.path)
            if fault == "empty page":
                return self.reply(200, [], _EMPTY_PAGE)
            if fault != "drop" and not isinstance(fault, tuple):
                connection = http.client.HTTPConnection("127.0.0.1", moto()[0])
                connection.request(self.command, path, body, headers)
                answer = connection.getresponse()
                # S3 repeats a part's checksum in its reply, and moto does not.
                echoed = [item for item in headers.items() if item[0] == "x-amz-checksum-sha256"]
                outcome = answer.status, answer.getheaders() + echoed * ("partNumber" in request.query), answer.read()
        self.close_connection = fault in ("drop", "drop the reply", "cut the reply")
        if isinstance(fault, tuple):
            self.reply(fault[0], [], f"<Error><Code>{fault[1]}</Code><Message>{fault[-1]}</Message></Error>".encode())
        elif fault not in ("drop", "drop the reply"):
            self.reply(*outcome, cut=fault == "cut the reply")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A killed client resets its connections."""


class Bucket:
    """`rule(request)` may return (status, code), "drop", "drop the reply", "cut the reply" or "empty page"."""

    def __init__(self, proxy):
        self.name, self.log, self.lock = f"bucket-{secrets.token_hex(4)}", [], threading.RLock()
        self.rule = lambda request: None
        self.url, self._backend = f"s3://{self.name}", moto()[1]
        self._state = self._backend.create_bucket(self.name, "us-east-1")
        self.options = {"endpoint_url": f"http://127.0.0.1:{proxy.server_port}", "key": KEY, "secret": SECRET}
        proxy.bucket = self

    def files(self, prefix=""):
        with self.lock:
            keys = self._state.keys.items()
            return {key.removeprefix(prefix): each.value for key, each in keys if key.startswith(prefix)}

    def put(self, key, data):
        with self.lock:
            self._backend.put_object(self.name, key, data)

    def delete(self, key):
        with self.lock:
            self._backend.delete_object(self.name, key)

    def download(self, prefix, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self.files(prefix).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def upload(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{prefix}{path.relative_to(folder)}", path.read_bytes())

    @property
    def uploads(self):
        """Those begun, and neither completed nor aborted."""
        return list(self._state.multiparts)


@cache
def proxy():
    server = _Server(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
