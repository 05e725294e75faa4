"""HTTP and S3 servers on loopback. Import the fixture that a test module needs:

from support.servers import s3  # noqa: F401
"""

import logging
import select
import socket
import socketserver
import threading
import uuid
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest


@dataclass
class S3:
    """An empty bucket. The variables that lead to it are in `os.environ`, so child processes have them."""

    url: str  # s3://BUCKET
    bucket: str
    endpoint: str
    client: object  # boto3's


@contextmanager
def s3_server():
    """The endpoint of a moto server."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


@pytest.fixture
def s3(monkeypatch):
    import boto3
    import s3fs

    with s3_server() as endpoint:
        variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()  # A cached one has an earlier server's endpoint.
        client = boto3.session.Session().client("s3", endpoint_url=endpoint)
        bucket = f"test-{uuid.uuid4().hex}"
        client.create_bucket(Bucket=bucket)
        yield S3(f"s3://{bucket}", bucket, endpoint, client)
        s3fs.S3FileSystem.clear_instance_cache()


class FileServer(ThreadingHTTPServer):
    """Serves a folder, keeps accounts, and misbehaves on request. A first path part `@name` is ignored,
    so that a test can tell clients apart.

    Attributes:
        requests: Every (method, path), in order.
        sent: Body bytes by path.
        drop: How many more downloads of each file name to cut off halfway.
        stall: File names whose next download stops halfway, until the server closes.
        validators: Whether it sends an ETag.
        queries: The queries that it accepts, or None for any.
        redirect: Where every request is sent instead, if anywhere.
    """

    daemon_threads = True
    request_queue_size = 128  # Beyond it, a client waits seconds to connect.

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.sent = Counter()
        self.drop = Counter()
        self.stall = set()
        self.validators = True
        self.queries = None
        self.redirect = None
        self.stalled = threading.Event()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up when tests kill them."""

    def downloads(self):
        """GET requests by path."""
        return Counter(path for method, path in self.requests if method == "GET")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._start()

    def do_GET(self):
        file = self._start()
        if file is None:
            return
        body = file.read_bytes()
        server = self.server
        stalls = file.name in server.stall
        if stalls or server.drop[file.name] > 0:
            server.drop[file.name] -= not stalls
            server.stall.discard(file.name)
            body = body[: len(body) // 2]
        server.sent[self._path] += len(body)
        self.wfile.write(body)
        if stalls:
            server.stalled.set()
            server.closing.wait()

    def _start(self):
        self._path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, self._path))
        file = self.server.folder.joinpath(*(p for p in self._path.split("/") if not p.startswith("@")))
        if self.server.redirect:
            self.send_response(302)
            self.send_header("Location", self.server.redirect)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None
        if self.server.queries is not None and urlsplit(self.path).query not in self.server.queries:
            self.send_error(403)
            return None
        if not file.is_file():
            self.send_error(404)
            return None
        status = file.stat()
        self.send_response(200)
        self.send_header("Content-Length", str(status.st_size))
        if self.server.validators:
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        return file


class CuttingProxy(socketserver.ThreadingTCPServer):
    """Relays to a loopback server, and hangs up on the next `cuts` connections that pass `after` bytes."""

    daemon_threads = True

    def __init__(self, endpoint, *, after, cuts):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port, self.after, self.cuts = urlsplit(endpoint).port, after, cuts

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            other, sent = {self.request: upstream, upstream: self.request}, 0
            while data := (source := select.select(list(other), [], [])[0][0]).recv(4096):
                sent += len(data) * (source is upstream)
                if sent > self.server.after and self.server.cuts:
                    self.server.cuts -= 1
                    return
                other[source].sendall(data)
