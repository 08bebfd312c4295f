"""A reverse proxy that serves one server under a path, and can hold back or break off its streams."""

import contextlib
import http.client
import http.server
import queue
import threading

_PATH = "/tools/opserve/"
_PER_HOP = {"host", "connection", "transfer-encoding"}


class ReverseProxy(http.server.ThreadingHTTPServer):
    """As nginx does by default, it gives the server its own address as the Host."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}{_PATH}"
        self.permits = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def hold(self):
        """Streams that begin from now on send only the events that `release` lets through, and never their end."""
        self.permits = queue.SimpleQueue()

    def release(self, events):
        for _ in range(events):
            self.permits.put(True)

    def break_off(self):
        self.permits.put(False)

    def __exit__(self, *_):
        if self.permits:
            self.break_off()
        self.shutdown()
        self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(_PATH):
            self.send_error(404)
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        connection = http.client.HTTPConnection(self.server.upstream, timeout=90)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request(self.command, self.path[len(_PATH) - 1 :], body or None, _end_to_end(self.headers))
            self._pass_on(connection.getresponse())

    do_POST = do_GET

    def _pass_on(self, reply):
        permits = self.server.permits
        self.send_response_only(reply.status)
        for header in _end_to_end(reply.headers).items():
            self.send_header(*header)
        self.end_headers()
        for line in reply:
            if permits and line.startswith(b"data: ") and not permits.get():
                return
            # An event may hold any number of tokens, so the permits may outlast the answer.
            if permits and b'"finish_reason":"' in line:
                while permits.get():
                    pass
                return
            self.wfile.write(line)


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _PER_HOP}
