"""An HTTP server on loopback that honours ranges. It can be slow, drop connections, mark versions and list folders."""

import contextlib
import hashlib
import html
import http.server
import re
import threading
import time
from urllib.parse import quote, unquote, urlsplit


def index_page(folder):
    """With the links to other places that Apache's has."""
    names = [quote(path.name) + "/" * path.is_dir() for path in folder.iterdir()]
    links = ["?C=N;O=D", "../", "/", "//example.invalid/a.wav", *names]
    return "".join(f'<a href="{html.escape(link)}">a name</a>' for link in links).encode()


def etag(path):
    return {"ETag": f'"{hashlib.sha1(path.read_bytes()).hexdigest()}"'}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        time.sleep(server.delay)
        if server.failures:
            self.send_error(server.failures.pop())
            return
        path = server.folder / unquote(parts.path).lstrip("/")
        query = server.query.format(name=path.name)
        server.asked.append((self.command, unquote(parts.path)))
        if self.command == "HEAD" and not server.allows_head:
            self.send_error(403)
            return
        if server.lists and parts.query == query and path.is_dir():
            self.send_whole(index_page(path), {"Content-Type": "text/html"})
            return
        if parts.query != query or not path.is_file():
            self.send_error(server.status_of_missing if parts.query == query else 403)
            return
        if server.encodes and path.name.endswith(server.encodes):
            server.requests += [(parts.path, 0)] * (self.command == "GET")
            self.send_whole(server.encode(path.read_bytes()), server.marks(path) | server.encoding)
            return
        size, span = path.stat().st_size, re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        span = span if server.honours_ranges else None
        start, stop = (int(span[1]), min(int(span[2]) + 1, size)) if span else (0, size)
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(stop - start))
        if server.honours_ranges and server.offers_ranges:
            self.send_header("Accept-Ranges", "bytes")
        if span:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        for name, value in server.marks(path).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            server.requests.append((parts.path, start))
            server.sizes.append(stop - start)
            if server.drops and start >= server.drops_from and server.requests.count((parts.path, start)) % 2:
                stop, self.close_connection = (start + stop) // 2, True
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET

    def send_whole(self, content, headers, status=200):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Throttling(Handler):
    """Answers first with each status and headers in `server.refusals`."""

    def do_GET(self):
        if self.server.refusals:
            self.refuse(*self.server.refusals.pop())
        else:
            super().do_GET()

    do_HEAD = do_GET

    def refuse(self, status, headers):
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()


class Gathering(Handler):
    """Holds requests until `server.gathers` are under way, or none has come for a while. It notes the most at once."""

    def do_GET(self):
        server = self.server
        with server.arrival:
            server.connections.add(self.client_address)
            server.waiting += 1
            server.most_at_once = max(server.most_at_once, server.waiting)
            server.arrival.notify_all()
            while server.most_at_once < server.gathers and server.arrival.wait(server.patience):
                pass
        # Further requests get the time to arrive, if the client allows more than it should.
        time.sleep(0.002)
        with server.arrival:
            server.waiting -= 1
        super().do_GET()


def gathering(folder, **settings):
    counts = {"arrival": threading.Condition(), "connections": set(), "waiting": 0, "most_at_once": 0}
    return serving(folder, Gathering, **counts | {"gathers": 0, "patience": 0.5, "marks": etag} | settings)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    delay, drops, drops_from, query, honours_ranges = 0, False, 0, "", True
    lists, allows_head = False, True
    refusals = ()
    offers_ranges = True


@contextlib.contextmanager
def serving(folder, handler=Handler, **settings):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.folder, server.requests, server.url = folder, [], f"http://127.0.0.1:{server.server_port}"
        server.sizes, server.failures, server.status_of_missing = [], [], 404
        server.asked, server.marks = [], lambda path: {}
        # Files whose names end in `encodes` are sent as `encode` makes them, with the headers in `encoding`.
        server.encodes, server.encode, server.encoding = "", bytes, {"Content-Encoding": "gzip"}
        vars(server).update(settings)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
