"""The target, in a process of its own. It ignores idempotency keys, so a request that is sent twice pays twice.

Each first path segment is a separate bank. A test queues faults for the coming writes or reads:
a status, `drop` (apply, then hang up), `ignore` (200 with no effect), `tenfold`, `stall` (apply, then wait for
/release), `late` (hang up, and apply at /release), or null for none.
"""

import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Bank:
    def __init__(self):
        self.balances = {"ann": 2000, "bob": 0, "cy": 0}
        self.transfers, self.writes, self.late = [], [], []
        self.faults = {"write": [], "read": []}
        self.stock, self.version, self.etag, self.applied = {"cards": 20}, 1, None, {}
        self.released = threading.Event()

    def current_etag(self):
        return f'"v{self.version}"' if self.etag is None else self.etag

    def move(self, transfer, sign):
        self.balances["ann"] -= sign * transfer["amount"]
        self.balances[transfer["to"]] += sign * transfer["amount"]

    def write(self, method, path, body, headers, scale=1):
        if method == "POST":
            transfer = {**body, "amount": body["amount"] * scale, "key": headers["Idempotency-Key"]}
            self.transfers.append(transfer)
            self.move(transfer, 1)
            return 200, transfer
        if method == "DELETE":
            for transfer in [it for it in self.transfers if it["key"] == path[1]]:
                self.transfers.remove(transfer)
                self.move(transfer, -1)
            return 200, None
        if headers["If-Match"] != self.current_etag():
            return 412, None
        self.applied[headers["Idempotency-Key"]] = True
        self.stock, self.version = {**body, "cards": body["cards"] * scale}, self.version + 1
        return 200, None

    def read(self, path):
        if path[0] == "transfers":
            return next((it for it in self.transfers if it["key"] == path[1]), None)
        return self.applied.get(path[1]) if path[0] == "applied" else getattr(self, path[0])

    def control(self, what, body):
        if what == "set":
            vars(self).update(body)
        elif what == "release":
            while self.late:
                self.late.pop(0)()
            self.released.set()
        return {name: getattr(self, name) for name in ("balances", "transfers", "writes", "stock")}


BANKS, LOCK = defaultdict(Bank), threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        name, *path = self.path.strip("/").split("/")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "null")
        with LOCK:
            bank = BANKS[name]
            fault, (status, answer) = self.serve(bank, path, body)
            etag, payload = bank.current_etag(), json.dumps(answer).encode()
        if fault == "stall":
            bank.released.wait(120)
        if fault in ("drop", "late"):
            return
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        if etag:
            self.send_header("ETag", etag)
        if status == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(payload)

    def serve(self, bank, path, body):
        if path[0] == "control":
            return None, (200, bank.control(path[1], body))
        queue = bank.faults.get("read" if self.command == "GET" else "write")
        fault = queue.pop(0) if queue else None
        if self.command != "GET":
            headers = {"key": self.headers["Idempotency-Key"], "if_match": self.headers["If-Match"]}
            bank.writes.append({"method": self.command, "path": path, "body": body, **headers})
        if isinstance(fault, int):
            return fault, (fault, None)
        if self.command == "GET":
            return fault, (200, None if fault == "ignore" else bank.read(path))
        if fault == "late":
            bank.late.append(lambda: bank.write(self.command, path, body, self.headers))
        if fault in ("ignore", "late"):
            return fault, (200, None)
        return fault, bank.write(self.command, path, body, self.headers, 10 if fault == "tenfold" else 1)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request  # noqa: N815

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients are killed in mid-request on purpose."""


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
