"""Servers on loopback for benchmarks. Each delays every request, and counts requests and bytes.

They share the cores with what is measured, so they do as little as they can.
"""

import contextlib
import multiprocessing
import os
import re
import socket
import subprocess
import threading
import time
import urllib.request
from urllib.parse import quote, unquote

USER, SECRET = "benchmark", "benchmark-secret"
REQUEST_LINE = re.compile(rb"(?:GET|HEAD|PUT|POST) (\S+) HTTP/1.1\r\n")
RANGE = re.compile(rb"\r\nrange: bytes=(\d*)-(\d*)", re.IGNORECASE)


class Server:
    """Runs `answer(connection, count)` on a thread for each connection, in a process of its own."""

    def __init__(self, answer):
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.totals = multiprocessing.Array("q", 2)
        self.process = multiprocessing.get_context("fork").Process(target=self.serve, args=(answer,), daemon=True)

    def __enter__(self):
        self.process.start()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.listener.close()

    def serve(self, answer):
        def quietly(connection):
            with connection, contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                answer(connection, self.count)

        while True:
            threading.Thread(target=quietly, args=(self.listener.accept()[0],), daemon=True).start()

    def count(self, requests, size):
        with self.totals.get_lock():
            totals = self.totals.get_obj()
            totals[0] += requests
            totals[1] += size

    def take_counts(self):
        """Returns the requests and the bytes since the last call."""
        requests, size = self.totals[:]
        self.count(-requests, -size)
        return requests, size


def web_server(folder, delay):
    """Serves files with ranges and ETags, and an index page for each folder."""

    def answer(connection, count):
        while request := connection.recv(65536):
            time.sleep(delay)
            path = f"{folder}/{unquote(REQUEST_LINE.match(request)[1].decode().partition('?')[0])}"
            count(1, send(connection, request, path))

    return Server(answer)


def send(connection, request, path):
    """Returns the size of the body."""
    wants_body = request.startswith(b"GET")
    if not os.path.isfile(path):
        entries = os.scandir(path) if os.path.isdir(path) else []
        page = "".join(f'<a href="{quote(entry.name)}{"/" * entry.is_dir()}">file</a>' for entry in entries)
        head = f"HTTP/1.1 {200 if page else 404} -\r\nContent-Type: text/html\r\nContent-Length: {len(page)}\r\n\r\n"
        connection.sendall((head + page * wants_body).encode())
        return len(page) * wants_body
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        start, stop, first_lines = 0, status.st_size, "HTTP/1.1 200 OK"
        span = RANGE.search(request)
        if span:
            start = int(span[1]) if span[1] else max(0, stop - int(span[2]))
            if span[1] and span[2]:
                stop = min(stop, int(span[2]) + 1)
            first_lines = f"HTTP/1.1 206 -\r\nContent-Range: bytes {start}-{stop - 1}/{status.st_size}"
        marks = f'ETag: "{status.st_mtime_ns}"\r\nAccept-Ranges: bytes'
        head = f"{first_lines}\r\n{marks}\r\nContent-Length: {stop - start}\r\n\r\n"
        connection.sendall(head.encode(), socket.MSG_MORE if wants_body else 0)
        sent = 0
        with contextlib.suppress(OSError):
            while wants_body and start + sent < stop:
                sent += os.sendfile(connection.fileno(), file.fileno(), start + sent, stop - start - sent)
        return sent


def delaying_proxy(port, delay):
    def pass_back(upstream, connection, count):
        block = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while size := upstream.recv_into(block):
                connection.sendall(block[:size])
                count(0, size)
            connection.shutdown(socket.SHUT_RDWR)

    def answer(connection, count):
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pass_back, args=(upstream, connection, count), daemon=True).start()
            while request := connection.recv(65536):
                if REQUEST_LINE.match(request):
                    count(1, 0)
                    time.sleep(delay)
                upstream.sendall(request)
            upstream.shutdown(socket.SHUT_RDWR)

    return Server(answer)


@contextlib.contextmanager
def minio(folder):
    """Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "--certs-dir", folder / "certs", "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*command, folder / "data"], env=os.environ | settings) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/minio/health/cluster"):
                    break
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def s3_options(url):
    return {"endpoint_url": url, "key": USER, "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}
