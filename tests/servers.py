"""Servers and launchers on loopback that tests start and end themselves."""

import contextlib
import http.client
import http.server
import itertools
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tests import warm
from tests.helpers import ROOT, is_sources, wait_until

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def listening(command, port):
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def gcs_server():
    """An emulator with one bucket. Yields a function from a key to its URL."""
    port = free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=b"]
    with listening([BIN / "gcp-storage-emulator", "start", *options], port):
        yield f"gs://b/{{}}?endpoint_override=127.0.0.1:{port}&scheme=http&anonymous=true".format


@contextlib.contextmanager
def s3_server():
    import boto3

    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    with listening(command, port), mock.patch.dict(os.environ, environment):
        client, numbers = boto3.client("s3"), itertools.count()

        def bucket(folder=None):
            name = f"bucket{next(numbers)}"
            client.create_bucket(Bucket=name)
            for file in folder.rglob("*") if folder else ():
                if file.is_file():
                    key = f"{folder.name}/{file.relative_to(folder)}"
                    client.put_object(Bucket=name, Key=key, Body=file.read_bytes())
            return name

        def contents(name, prefix):
            listed = client.list_objects_v2(Bucket=name, Prefix=f"{prefix}/")
            keys = [entry["Key"] for entry in listed.get("Contents", [])]
            return {
                key[len(prefix) + 1 :]: client.get_object(Bucket=name, Key=key)["Body"].read()
                for key in keys
                if key != f"{prefix}/" and not is_sources(key)
            }

        yield SimpleNamespace(client=client, bucket=bucket, contents=contents)


@contextlib.contextmanager
def file_server(root, fault=lambda path: None, ranges=True, certificate=None):
    """Serves `root` over HTTP, which is also how S3 and GCS are read. Yields the port.

    fault(path) may return "503", "drop" (no answer), "cut" (half an answer), "stall", "drip" (a
    byte now and then), or a function that gets the request and answers it or returns "serve".
    """
    ended = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_):
            pass

        def do_GET(self):
            path, trouble = unquote(urlsplit(self.path).path), fault(self.path)
            file = root / path.rpartition("/storage/v1/b/")[2].replace("/o/", "/").lstrip("/")
            if callable(trouble) and (trouble := trouble(self)) is None:
                return
            trouble = None if trouble == "serve" else trouble
            self.close_connection = trouble in ("drop", "cut", "stall", "drip")
            if trouble == "stall":
                ended.wait()
            elif trouble == "drip":
                with contextlib.suppress(OSError):
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
                    while not ended.wait(0.05):
                        self.wfile.write(b"x")
            elif trouble == "503" or not file.is_file():
                self.answer(503 if trouble else 404, b"")
            elif trouble != "drop":
                data = file.read_bytes()
                asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
                if not (asked and ranges):
                    self.answer(200, data, trouble)
                elif part := data[int(asked[1]) : int(asked[2] or len(data)) + 1]:
                    span = f"{asked[1]}-{int(asked[1]) + len(part) - 1}"
                    self.answer(206, part, trouble, f"bytes {span}/{len(data)}")
                else:
                    self.answer(416, b"", trouble, f"bytes */{len(data)}")

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET  # The last three are for `fault`.

        def answer(self, status, body, trouble=None, content_range=None, **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.send_header("Content-Length", str(len(body)))
            if content_range:
                self.send_header("Content-Range", content_range)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if trouble == "cut" else body)

        def handle(self):
            with contextlib.suppress(ConnectionError):  # A client may hang up before the body.
                super().handle()

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    server = Server(("127.0.0.1", 0), Handler)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate.configure_cert(context)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server.server_port
    finally:
        ended.set()
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def hub_server(root, redirects=lambda path: True):
    """Like Hugging Face: it redirects to a store, and signs for the Range that it was asked.

    Yields its `url`, the Authorization of each request `at_hub` and `at_store`, the store's
    `refusals`, and `valid`, the signatures that have not expired. Set `single_use` to make each
    expire when it is used.
    """
    hub = SimpleNamespace(at_hub=[], at_store=[], refusals=[], valid={}, single_use=False)
    signatures = itertools.count()

    def redirect(request):
        hub.at_hub.append(request.headers["Authorization"])
        if not redirects(request.path):
            return "serve"
        signature = str(next(signatures))
        hub.valid[signature] = request.headers["Range"] or "any"
        location = f"http://127.0.0.1:{store}{request.path}?{signature}"
        return request.answer(302, b"Found.", Location=location)

    def serve(request):
        hub.at_store.append(request.headers["Authorization"])
        look_up = hub.valid.pop if hub.single_use else hub.valid.get
        signed_for = look_up(request.path.partition("?")[2], "expired")
        if signed_for in ("any", request.headers["Range"]):
            return "serve"
        hub.refusals.append(request.path)
        return request.answer(403, b"Auth failed: invalid range")

    with file_server(root, lambda _: serve) as store, file_server(root, lambda _: redirect) as port:
        hub.url = f"http://127.0.0.1:{port}"
        yield hub


def s3_login(request):
    """Whatever says who signed a request: its header, or its URL's query. Empty if nobody did."""
    query = unquote(urlsplit(request.path).query)
    return request.headers["Authorization"] or (query if "X-Amz-Signature" in query else "")


def s3_error(request, status, code):
    request.answer(status, f"<Error><Code>{code}</Code></Error>".encode())


@contextlib.contextmanager
def s3_with_policy(upstream):
    """S3's access control, in front of the `s3_server` at that address. Yields the policy.

    `keys` are the access keys that exist. `may_use(key)` and `may_list(prefix)` say what those may
    do. A missing key is a 404 only if it may be listed.
    `denied` may hold "s3:DeleteObject" and "s3:DeleteObjectVersion".
    """
    policy = SimpleNamespace(keys={"test"}, may_use=lambda _: True, may_list=lambda _: True)
    policy.denied = set()

    def guard(request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        url = urlsplit(request.path)
        key = unquote(url.path).lstrip("/").partition("/")[2]
        prefix = dict(parse_qsl(url.query)).get("prefix")
        signer = re.search("Credential=([^/]+)", s3_login(request))
        if (signer and signer[1]) not in policy.keys:
            return s3_error(request, 403, "InvalidAccessKeyId" if signer else "AccessDenied")
        if not (policy.may_use(key) if key else policy.may_list(prefix or "")):
            return s3_error(request, 403, "AccessDenied")
        deletion = "s3:DeleteObjectVersion" if "versionId=" in url.query else "s3:DeleteObject"
        if request.command == "DELETE" and deletion in policy.denied:
            return s3_error(request, 403, "AccessDenied")
        with contextlib.closing(http.client.HTTPConnection(urlsplit(upstream).netloc)) as store:
            store.request(request.command, request.path, body, dict(request.headers))
            answer = store.getresponse()
            data = answer.read()
        if answer.status == 404 and not policy.may_list(key):
            return s3_error(request, 403, "AccessDenied")
        request.send_response_only(answer.status)
        for name, value in answer.getheaders():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(data)
        return None

    with file_server(Path(), lambda _: guard) as port:
        policy.endpoint = f"http://127.0.0.1:{port}"
        policy.url = lambda path: f"s3://{quote(path)}?endpoint_override={policy.endpoint}"
        yield policy


class NotFoundCache:
    """Like gcsfuse or a CDN: what was not found is not looked for again for `seconds`."""

    def __init__(self, seconds):
        self.seconds, self.until, self.wrong_answers = seconds, {}, 0
        self.hidden = set()  # as if asked for just before they were written, however slow a test is

    def finds(self, path):
        now, exists = time.monotonic(), os.path.exists(path)
        if now >= self.until.get(path, 0):
            if exists and path not in self.hidden:
                return True
            self.hidden.discard(path)
            self.until[path] = now + self.seconds
        self.wrong_answers += exists
        return False

    def wait_out(self):
        self.until.clear()


def torchrun(script, *arguments, agents=2, each=2, fresh=False):
    """Run several agents as if on several machines, and return what they print.

    The agents are warm forks, and fork a file's ranks in turn. With `fresh`, or if `script` is
    ["-m", module], the ranks are new processes, as they are by default.
    """
    shared = [f"--nnodes={agents}", f"--nproc-per-node={each}", "--master-addr=127.0.0.1"]
    if not fresh and script[0] != "-m":
        shared += ["--run-path", "--start-method=fork"]
    shared += [f"--master-port={free_port()}", *script, *map(str, arguments)]

    def agent(rank):
        return warm.run("torch.distributed.run", f"--node-rank={rank}", *shared, cwd=ROOT)

    with ThreadPoolExecutor(agents) as pool:
        results = list(pool.map(agent, range(agents)))
    assert [done.returncode for done in results] == [0] * agents, [done.stderr for done in results]
    return "".join(done.stdout for done in results)
