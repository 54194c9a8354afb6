"""A loopback proxy in front of PostgreSQL that counts round trips and breaks connections.

    with Proxy(url) as proxy:
        store = Store(proxy.url)
        proxy.round_trips = 0               # logging in is not counted; see `connections`
        fault = proxy.drop_before(b"Hi")    # the server never sees the request
        fault = proxy.drop_after(b"Hi")     # the server answers, the client never hears
        fault = proxy.hold(b"Hi", drop_client=True)
        ...
        assert fault.triggered.is_set()
        fault.deliver()                     # the held request reaches the server now
        proxy.stall(); proxy.resume()

A fault strikes once, on the first request that contains its bytes (by default, the next request).
Match on a parameter: the text of a prepared statement is sent only once, and apart from its run.
With `skip=n` it lets n such requests pass first. `proxy.disarm()` calls off those yet to strike.
"""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from psycopg.conninfo import conninfo_to_dict

from tests.support.processes import changed_url

ENDS_REQUEST = b"QSHcf"  # Query, Sync, Flush, CopyDone, CopyFail
NOT_A_REQUEST = b"pX"  # password, Terminate
READY_FOR_QUERY = b"Z\x00\x00\x00\x05"


@dataclass
class Fault:
    marker: bytes
    reaches_server: bool
    drops_client: bool
    held: bool = False
    skip: int = 0
    triggered: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)

    def deliver(self):
        """Send the held request on, and wait for the server to answer it."""
        self.released.set()
        assert self.answered.wait(30), "the server did not answer the held request"


class Proxy:
    def __init__(self, url):
        target = conninfo_to_dict(url)
        self._target = (target["host"], int(target.get("port", 5432)))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._address = self._listener.getsockname()
        self._lock = threading.Lock()
        self._flowing = threading.Event()
        self._flowing.set()
        self._faults = []
        self._links = set()
        self._closed = False
        self.round_trips = self.connections = 0
        self.url = changed_url(
            url, host="127.0.0.1", port=self._address[1], sslmode="disable", gssencmode="disable"
        )
        self._acceptor = _in_background(self._accept)

    def drop_before(self, marker=b"", skip=0):
        return self._arm(Fault(marker, reaches_server=False, drops_client=True, skip=skip))

    def drop_after(self, marker=b"", skip=0):
        return self._arm(Fault(marker, reaches_server=True, drops_client=True, skip=skip))

    def hold(self, marker=b"", drop_client=False, skip=0):
        return self._arm(Fault(marker, True, drop_client, held=True, skip=skip))

    def disarm(self):
        with self._lock:
            self._faults = [fault for fault in self._faults if fault.triggered.is_set()]

    def stall(self):
        """Pass nothing in either direction, on old and new connections, until `resume`."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def drop_all(self):
        for link in self._links.copy():
            _hang_up(link.client, link.server)

    def close(self):
        self._closed = True
        socket.create_connection(self._address).close()  # wakes accept()
        self._acceptor.join()
        self._listener.close()
        self.drop_all()
        self.resume()
        for fault in self._faults:
            fault.released.set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _arm(self, fault):
        self._faults.append(fault)
        return fault

    def _accept(self):
        while not self._closed:
            _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with suppress(OSError), client, client.makefile("rb") as incoming:
            startup = _read_sized(incoming)
            with socket.create_connection(self._target) as server:
                link = _Link(client, server)
                with self._lock:
                    self._links.add(link)
                    self.connections += 1
                replies = _in_background(self._pass_replies, link)
                with suppress(OSError):
                    self._send(server, startup)
                    self._pass_requests(incoming, link)
                _hang_up(client, server)
                replies.join()
                self._links.discard(link)

    def _pass_requests(self, incoming, link):
        request = bytearray()
        while kind := incoming.read(1):
            request += kind + _read_sized(incoming)
            if kind in ENDS_REQUEST and (fault := self._note(request, link)):
                if not fault.reaches_server:
                    return
                if fault.held:
                    if fault.drops_client:
                        _hang_up(link.client)
                    fault.released.wait()
                link.fault = fault
                self._send(link.server, request)
                if fault.drops_client:
                    fault.answered.wait()
                    return
                request.clear()
            elif kind in ENDS_REQUEST + NOT_A_REQUEST:
                self._send(link.server, request)
                request.clear()

    def _note(self, request, link):
        """Count the request, and return the fault that it sets off, if any."""
        with self._lock:
            self.round_trips += link.server_spoke_last
            link.server_spoke_last = False
            for fault in self._faults:
                if not fault.triggered.is_set() and fault.marker in request:
                    fault.skip -= 1
                    if fault.skip < 0:
                        fault.triggered.set()
                        return fault
        return None

    def _pass_replies(self, link):
        tail = b""
        with suppress(OSError):
            while reply := link.server.recv(1 << 16):
                link.server_spoke_last = True
                fault, tail = link.fault, (tail + reply[-6:])[-6:]
                if fault and tail.startswith(READY_FOR_QUERY):
                    fault.answered.set()
                if not (fault and fault.drops_client):
                    self._send(link.client, reply)
        if link.fault:
            link.fault.answered.set()
        self._flowing.wait()
        _hang_up(link.client)

    def _send(self, destination, data):
        self._flowing.wait()
        destination.sendall(data)


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.server_spoke_last = False
        self.fault = None
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _read_sized(stream):
    header = stream.read(4)
    size = int.from_bytes(header) - 4
    if len(header) < 4 or len(body := stream.read(size)) < size:
        raise ConnectionResetError
    return header + body


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _in_background(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
