"""What the tests' servers share."""

import http.server
import threading


class LoopbackServer(http.server.ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients that time out or are killed hang up."""


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass
