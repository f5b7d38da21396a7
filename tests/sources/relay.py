"""A TCP proxy on loopback that delays or spoils requests, which must have no body."""

import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress

_SLOW_DOWN = b"<Error><Code>SlowDown</Code></Error>"


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self.fault, self.left = None, None
        with socket.create_connection(self.server.upstream) as upstream:
            for each in (upstream, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self.pass_replies, args=(upstream,))
            replies.start()
            with suppress(OSError):
                self.pass_requests(upstream)
            with suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)
            replies.join()

    def pass_requests(self, upstream):
        head = b""
        while data := self.request.recv(1 << 16):
            if not (head := head + data).endswith(b"\r\n\r\n"):
                continue
            self.fault, self.left = self.server.choose()
            if self.fault in (429, 503):
                lines = f"HTTP/1.1 {self.fault} Busy\r\nContent-Length: {len(_SLOW_DOWN)}\r\n\r\n"
                self.request.sendall(lines.encode() + _SLOW_DOWN)
            else:
                upstream.sendall(head)
            head = b""

    def pass_replies(self, upstream):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while count := upstream.recv_into(buffer):
                if self.left is not None and count > self.left:
                    self.request.sendall(buffer[: self.left])
                    break
                if self.left is not None:
                    self.left -= count
                self.request.sendall(buffer[:count])
            if self.fault == "reset":
                self.request.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            if self.fault != "stall":
                self.request.shutdown(socket.SHUT_RD)  # which ends `pass_requests`


class RelayServer(socketserver.ThreadingTCPServer):
    request_queue_size = 256

    def process_request(self, request, address):
        self.clients.append(request)
        super().process_request(request, address)

    def shutdown_request(self, request):
        request.close()  # with no orderly shutdown first, or there could be no reset


@contextmanager
def relaying(url, choose):
    """`choose()` gives each request's fault, and after how many bytes of the reply it strikes.

    A fault is None, "reset", "cut", "stall", 429 or 503. All threads have ended when this does.
    """
    with RelayServer(("127.0.0.1", 0), Relay) as server:
        server.upstream = ("127.0.0.1", int(url.rpartition(":")[2]))
        server.choose, server.clients = choose, []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            thread.join()
            for client in server.clients:
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
