"""An HTTP server on the loopback address that serves a folder, and may be slow, flaky or guarded."""

import contextlib
import itertools
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _answer(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        server, (name, _, query) = self.server, self.path[1:].partition("?")
        time.sleep(server.delay)
        turn, rest = divmod(next(server.requests), server.fail_every or 1)
        failing, file = server.fail_every and not rest, server.folder / name
        server.faults += bool(failing)
        if failing and turn % 2:
            return self._answer(503)
        if query != server.token or not file.is_file():
            return self._answer(403 if file.is_file() else 404)
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, file.stat().st_size)
        self._answer(206 if wanted else 200, stop - start, ETag=file.stat().st_mtime_ns)
        if self.command == "GET":
            with file.open("rb") as content, contextlib.suppress(ConnectionError):
                content.seek(start)
                self.close_connection = bool(failing)  # In the middle of the body.
                asked = "Range" in self.headers  # Without one, the client only wants the size, and hangs up.
                server.sent[name] += stop - start if asked and not failing else 0
                self.wfile.write(content.read((stop - start) // (2 if failing else 1)))
        return None

    do_HEAD = do_GET


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A killed client resets its connections."""


@contextlib.contextmanager
def serving(folder, fail_every=0, delay=0.0, token="", ranges=True):
    """The server has its `url`, the bytes `sent` of each file, and a count of its `faults`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(folder=folder, fail_every=fail_every, delay=delay, token=token, ranges=ranges)
        server.requests, server.sent, server.faults = itertools.count(1), Counter(), 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
