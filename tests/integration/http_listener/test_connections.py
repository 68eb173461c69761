"""Connections under `--listen`, with and without TLS: framing, slow clients, disconnects and clean-up."""

import contextlib
import http.client
import json
import socket
import ssl
import struct
import sys
import time

import pytest
from integration.http_listener.listener import POST_HEAD, make_modern_request
from integration.http_listener.stdio_http_bridge import make_modern_headers
from support import DEFAULT_TIMEOUT, MODERN, get_text, parse_echo_result, wait_until
from support.messages import HANG, make_run_params
from support.supervision import RESOURCE_COUNTER_SETUP, FileBarrier, get_resource_counts

IDLE_TIMEOUT = 0.3
SHORT_TIMEOUTS = {"CONNECTION_IDLE_TIMEOUT": IDLE_TIMEOUT, "CONNECTION_POLL_SECONDS": 0.02}
LARGE_SIZE = 4_000_000
SOCKET_BUFFER_BYTES = 1 << 16
# Accepted sockets inherit the buffer size. The default could hold a whole large response.
SEND_BUFFER_SETUP = f"""
import socket

class Socket(socket.socket):
    def listen(self, *args):
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, {SOCKET_BUFFER_BYTES})
        super().listen(*args)

socket.socket = Socket
"""
PROGRESS = {"progress": 1}
LARGE_PROGRESS = {"progress": {"progress": 1, "message": "x" * 50_000}}


def make_call(*steps):
    call = make_modern_request("tools/call", **make_run_params("s", *steps))
    call["params"]["_meta"]["progressToken"] = 1
    return call


def encode_request(*steps, headers="", chunk_size=None, padding=""):
    """Return an HTTP request for a call that runs `steps`. `headers` are more lines for its head."""
    call = make_call(*steps)
    call["params"]["arguments"]["padding"] = padding
    body = json.dumps(call)
    headers += "".join(f"{name}: {value}\r\n" for name, value in make_modern_headers(call).items())
    if not chunk_size:
        return f"{POST_HEAD}{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    chunks = [body[start : start + chunk_size] for start in range(0, len(body), chunk_size)]
    body = "".join(f"{len(chunk):x}\r\n{chunk}\r\n" for chunk in [*chunks, ""])
    return f"{POST_HEAD}{headers}Transfer-Encoding: chunked\r\n\r\n{body}".encode()


class Client:
    """A socket whose responses share one read buffer, so that none of a pipelined response is lost."""

    def __init__(self, sock):
        self.sock = sock
        self.file = sock.makefile("rb")

    def makefile(self, mode):
        return UnclosableFile(self.file)

    def read_response(self):
        response = http.client.HTTPResponse(self)
        response.begin()
        return response

    def read_result(self):
        return json.loads(self.read_response().read())["result"]

    def shut_down_output(self):
        """Send a FIN. `SSLSocket.shutdown` would also stop decrypting."""
        socket.socket.shutdown(self.sock, socket.SHUT_WR)

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self):
        self.file.close()
        self.sock.close()


class UnclosableFile:
    def __init__(self, file):
        self.read = file.read
        self.readline = file.readline

    def close(self):
        pass

    flush = close


class Endpoint:
    """A listener, and connections to it, which use TLS if there is a `certificate`."""

    def __init__(self, proxy_env, listen, certificate):
        self.proxy_env = proxy_env
        self.listen = listen
        self.certificate = certificate
        self.context = certificate and ssl.create_default_context(cafile=certificate)
        self.listener = None

    def start(self, *flags, **constants):
        tls_flags = ["--tls-cert", self.certificate] if self.certificate else []
        self.listener = self.listen(*flags, *tls_flags, constants=constants)
        self.startup_stderr = self.listener.proxy.wait(self._get_complete_stderr)
        return self

    def _get_complete_stderr(self):
        stderr = self.listener.proxy.stderr
        return "The token is in" in stderr and stderr.endswith("\n") and stderr

    def connect(self, data=b""):
        sock = socket.socket()
        sock.settimeout(DEFAULT_TIMEOUT)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect(("127.0.0.1", self.listener.port))
        if self.context:
            sock = self.context.wrap_socket(sock, server_hostname="127.0.0.1")
        client = Client(sock)
        self.listener.connections.append(client)
        sock.sendall(data)
        return client

    def assert_serves_call(self):
        with contextlib.closing(self.connect(encode_request({"text": "served"}))) as client:
            assert get_text(client.read_result()) == "served"

    def wait_for_no_connections(self):
        """Wait until the proxy holds no connection or exchange, and return its resource counts."""

        def get_idle_counts():
            counts = get_resource_counts(self.proxy_env)
            return not {"HTTPServerConnection", "HTTPExchange"} & set(counts["instances"]) and counts

        return wait_until(get_idle_counts)


@pytest.fixture(autouse=True)
def server(proxy_env):
    proxy_env.setup_code = SEND_BUFFER_SETUP + RESOURCE_COUNTER_SETUP
    return proxy_env.add_server("s", MODERN)


@pytest.fixture(params=["plain", "tls"])
def endpoint(request, proxy_env, listen):
    """An `Endpoint` that the test starts. The proxy must exit normally, and log nothing of its own."""
    certificate = request.getfixturevalue("certificate") if request.param == "tls" else None
    endpoint = Endpoint(proxy_env, listen, certificate)
    yield endpoint
    if endpoint.listener:
        assert endpoint.listener.stop() == 0
        lines = endpoint.listener.proxy.stderr.removeprefix(endpoint.startup_stderr).splitlines()
        assert not [line for line in lines if not line.startswith("[s] ")]  # the server may be stopped within a line


def read_slowly(response, size, block_size=SOCKET_BUFFER_BYTES):
    """Return up to `size` bytes of a body, read at a limited rate."""
    data = bytearray()
    while len(data) < size and (block := response.read(block_size)):
        data += block
        time.sleep(0.01)
    return data


# Heads.


def test_pipelined_requests_are_answered_in_order(endpoint):
    requests = [encode_request({"sleep": 0.05}, {"text": "0"})]
    requests += [encode_request({"text": str(index)}, chunk_size=index % 2 * 50) for index in range(1, 10)]
    client = endpoint.start().connect(b"".join(requests))
    assert [get_text(client.read_result()) for _ in requests] == list("0123456789")


def test_pipelined_input_beyond_read_buffer_is_served(endpoint):
    requests = [encode_request({"sleep": 0.05}, {"text": "ok"}, padding="x" * 200_000)] * 4
    client = endpoint.start().connect(b"".join(requests))
    assert [get_text(client.read_result()) for _ in requests] == ["ok"] * 4


def test_head_with_bare_line_feeds_is_served(endpoint):
    client = endpoint.start().connect(encode_request({"text": "ok"}).replace(b"\r\n", b"\n"))
    assert get_text(client.read_result()) == "ok"


def test_blank_line_between_requests_is_ignored(endpoint):
    client = endpoint.start().connect((encode_request({"text": "ok"}) + b"\r\n") * 2)
    assert [get_text(client.read_result()) for _ in range(2)] == ["ok", "ok"]


def test_head_size_and_header_count_are_limited(endpoint):
    endpoint.start()
    for headers, expected_status in [
        (f"Name: {'x' * 60_000}\r\n", 200),
        (f"Name: {'x' * 70_000}\r\n", 431),
        (f"Name: {'x' * 10_000}\r\n" * 7, 431),
        ("Name: value\r\n" * 101, 431),
    ]:
        response = endpoint.connect(encode_request(headers=headers)).read_response()
        assert (response.status, response.will_close) == (expected_status, expected_status != 200)
    assert endpoint.connect(b"GET /" + b"x" * 70_000).read_response().status == 431


def test_invalid_request_line_gets_error_without_blank_line(endpoint):
    endpoint.start()
    for line, expected_status in [
        (b"nonsense\r\n", 400),
        (b'{"jsonrpc": "2.0", "id": 1}\n', 400),
        (b"GET /mcp HTTP/1.x\r\n\r\n", 400),
        (b"GET /a b HTTP/1.1\r\n\r\n", 400),
        (b"GET /mcp\r\n", 505),
        (b"GET /mcp HTTP/0.9\r\n", 505),
        (b"PRI * HTTP/2.0\r\n", 505),
    ]:
        response = endpoint.connect(line).read_response()
        assert (response.status, response.will_close) == (expected_status, True), line


@pytest.mark.parametrize("padding_size", [0, 2 * LARGE_SIZE])
def test_unknown_method_gets_501(endpoint, padding_size):
    client = endpoint.start().connect(encode_request(padding="x" * padding_size).replace(b"POST", b"PUT", 1))
    response = client.read_response()
    assert (response.status, response.will_close) == (501, True)


def test_expect_100_continue(endpoint):
    head, separator, body = encode_request({"text": "ok"}, headers="Expect: 100-continue\r\n").partition(b"\r\n\r\n")
    client = endpoint.start().connect(head + separator)
    assert [client.file.readline(), client.file.readline()] == [b"HTTP/1.1 100 Continue\r\n", b"\r\n"]
    client.sock.sendall(body)
    assert get_text(client.read_result()) == "ok"


# Chunked bodies.


def test_many_small_chunks_are_decoded_quickly(endpoint):
    padding = "x" * 50_000
    request = encode_request(chunk_size=1, padding=padding)
    endpoint.start()
    start_time = time.monotonic()
    assert parse_echo_result(endpoint.connect(request).read_result())["arguments"]["padding"] == padding
    assert time.monotonic() - start_time < 3


def test_chunked_body_may_arrive_in_single_bytes(endpoint):
    request = encode_request({"text": "ok"}, chunk_size=20)[:-2] + b"Trailer: value\r\n\r\n"
    client = endpoint.start().connect(request[:-100])
    for byte in request[-100:]:
        time.sleep(0.002)  # so that the proxy reads each byte separately
        client.sock.sendall(bytes([byte]))
    client.sock.sendall(request)
    assert [get_text(client.read_result()) for _ in range(2)] == ["ok", "ok"]


def test_unterminated_trailers_get_400(endpoint):
    request = encode_request(chunk_size=100)[:-2] + (b"Trailer: " + b"x" * 10_000 + b"\r\n") * 10
    assert endpoint.start().connect(request).read_response().status == 400


def test_stalled_chunked_upload_is_closed_and_leaves_no_thread(endpoint):
    endpoint.start(**SHORT_TIMEOUTS)
    thread_count = endpoint.wait_for_no_connections()["threads"]
    clients = [endpoint.connect(encode_request(chunk_size=100)[:-size]) for size in (1, 2, 5, 6, 20)]
    assert [client.file.read() for client in clients] == [b""] * 5
    assert endpoint.wait_for_no_connections()["threads"] <= thread_count


# Slow clients.


@pytest.mark.parametrize("ending", ["http_1_0", "connection_close", "half_close"])
def test_last_response_is_complete_when_read_slowly(endpoint, ending):
    request = encode_request({"big": LARGE_SIZE}, headers="Connection: close\r\n" * (ending == "connection_close"))
    if ending == "http_1_0":
        request = request.replace(b"HTTP/1.1", b"HTTP/1.0", 1)
    client = endpoint.start().connect(request)
    response = client.read_response()
    if ending == "half_close":
        client.shut_down_output()
    assert len(get_text(json.loads(read_slowly(response, 2 * LARGE_SIZE))["result"])) == LARGE_SIZE
    assert client.file.read() == b""


def test_half_closed_client_gets_response(endpoint):
    endpoint.start(CONNECTION_POLL_SECONDS=DEFAULT_TIMEOUT)
    client = endpoint.connect(encode_request({"text": "ok"}))
    client.shut_down_output()
    assert get_text(client.read_result()) == "ok"
    assert client.file.read() == b""


@pytest.mark.parametrize("chunk_size", [None, 100])
def test_progressing_upload_outlasts_idle_timeout(endpoint, chunk_size):
    request = encode_request({"text": "ok"}, chunk_size=chunk_size, padding="x" * 2000)
    client = endpoint.start(**SHORT_TIMEOUTS).connect(request[:-2000])
    for start in range(len(request) - 2000, len(request), 100):
        time.sleep(IDLE_TIMEOUT / 10)
        client.sock.sendall(request[start : start + 100])
    assert get_text(client.read_result()) == "ok"


def test_progressing_download_outlasts_idle_timeout(endpoint):
    client = endpoint.start(**SHORT_TIMEOUTS).connect(encode_request({"big": LARGE_SIZE}))
    body = read_slowly(client.read_response(), 2 * LARGE_SIZE)
    assert len(get_text(json.loads(body)["result"])) == LARGE_SIZE


def test_progressing_stream_outlasts_idle_timeout_while_backlog_grows(endpoint):
    request = encode_request({"repeat": [250, LARGE_PROGRESS, {"sleep": 0.003}]}, {"text": "done"})
    endpoint.start("--max-message-mb", 20, CONNECTION_IDLE_TIMEOUT=IDLE_TIMEOUT, CONNECTION_POLL_SECONDS=0.1)
    response = endpoint.connect(request).read_response()
    read_slowly(response, 1_200_000, block_size=16_000)
    assert b'"done"' in response.read()[-200:]


@pytest.mark.parametrize("steps", [[{"big": LARGE_SIZE}], [{"repeat": [40, LARGE_PROGRESS]}, HANG]])
def test_client_that_reads_nothing_is_closed_after_idle_timeout(endpoint, steps):
    response = endpoint.start(**SHORT_TIMEOUTS).connect(encode_request(*steps)).read_response()
    endpoint.assert_serves_call()
    endpoint.wait_for_no_connections()
    with pytest.raises((http.client.IncompleteRead, OSError)):
        response.read()


def test_unread_stream_is_closed_at_backlog_limit(endpoint, server):
    endpoint.start("--max-message-mb", 1)
    response = endpoint.connect(encode_request({"repeat": [60, LARGE_PROGRESS]}, HANG)).read_response()
    endpoint.assert_serves_call()
    assert server.wait("notifications/cancelled")["params"]["requestId"] == server.wait("tools/call")["id"]
    with pytest.raises((http.client.IncompleteRead, OSError)):
        response.read()


def test_waiting_response_gets_keepalive_comments(proxy_env, endpoint):
    barrier = FileBarrier(proxy_env)
    endpoint.start(**SHORT_TIMEOUTS, KEEPALIVE_POLL_COUNT=2)
    response = endpoint.connect(encode_request(barrier.wait, {"text": "late"})).read_response()
    assert response.headers["Content-Type"] == "text/event-stream"
    assert response.read(30) == b":\n\n" * 10  # which takes longer than the idle timeout
    barrier.open()
    assert get_text(json.loads(response.read().partition(b"data:")[2])["result"]) == "late"


# Disconnects.


def test_disconnect_with_unread_input_cancels_request(endpoint, server):
    endpoint.start(**SHORT_TIMEOUTS, KEEPALIVE_POLL_COUNT=10**6)
    client = endpoint.connect(encode_request(HANG) + b"\r\n")
    call = server.wait("tools/call")
    client.shut_down_output()
    assert server.wait("notifications/cancelled")["params"]["requestId"] == call["id"]


def test_disconnect_cancels_large_pipelined_request(endpoint, server):
    """The second request fills the read buffer, so that reading is paused when it starts to run."""
    endpoint.start(**SHORT_TIMEOUTS, KEEPALIVE_POLL_COUNT=10**6, MAX_HEAD_BYTES=1000)
    client = endpoint.connect(encode_request({"sleep": 0.1}))
    server.wait("tools/call")
    client.sock.sendall(encode_request(HANG, padding="x" * 2000))
    wait_until(lambda: len(server.get_received("tools/call")) == 2)
    client.shut_down_output()
    server.wait("notifications/cancelled")


def test_pipelined_request_of_closed_connection_does_not_run(endpoint, server):
    endpoint.start(**SHORT_TIMEOUTS).connect(encode_request({"big": LARGE_SIZE}) + encode_request()).read_response()
    endpoint.wait_for_no_connections()
    endpoint.assert_serves_call()
    assert len(server.get_received("tools/call")) == 2


@pytest.mark.parametrize("disconnect", [Client.reset, Client.close])
def test_disconnect_in_each_phase_releases_connection(endpoint, server, disconnect):
    endpoint.start(MAX_CONNECTIONS=12, CONNECTION_POLL_SECONDS=0.05).assert_serves_call()
    wait_until(lambda: list(endpoint.proxy_env.home.rglob("run/*.lock")))  # the status lock takes a descriptor
    counts = endpoint.wait_for_no_connections()
    clients = [Client(endpoint.listener.open_socket())]  # before any TLS handshake
    for data in [b"", b"POST /m", encode_request()[:-5], encode_request(chunk_size=100)[:-20], encode_request(HANG)]:
        clients.append(endpoint.connect(data))
    wait_until(lambda: len(server.get_received("tools/call")) == 2)
    for data in [
        encode_request(),
        encode_request(PROGRESS, HANG),
        encode_request({"big": LARGE_SIZE}),
        encode_request({"big": LARGE_SIZE}, headers="Connection: close\r\n"),
        encode_request().replace(b"Bearer", b"Basic"),
    ]:
        clients.append(endpoint.connect(data))
        clients[-1].read_response()
    for client in clients:
        disconnect(client)
    final_counts = endpoint.wait_for_no_connections()
    assert final_counts["descriptors"] == counts["descriptors"]
    assert final_counts["threads"] <= counts["threads"]
    wait_until(lambda: len(server.get_received("notifications/cancelled")) == 2)
    for client in [endpoint.connect(encode_request()) for _ in range(12)]:  # so the connection count was zero
        assert client.read_response().status == 200


@pytest.mark.skipif(sys.platform == "win32", reason="terminate() sends no signal")
def test_sigterm_delivers_errors_of_open_requests(endpoint, server):
    endpoint.start()
    waiting_client = endpoint.connect(encode_request(HANG))
    stream = endpoint.connect(encode_request(PROGRESS, HANG)).read_response()
    for data in [b"", encode_request()[:-5], encode_request(chunk_size=100)[:-20]]:
        endpoint.connect(data)
    wait_until(lambda: len(server.get_received("tools/call")) == 2)
    endpoint.listener.proxy.process.terminate()
    for text in [waiting_client.read_response().read(), stream.read().rpartition(b"data:")[2]]:
        assert "mcproxy is stopping" in json.loads(text)["error"]["message"]
    endpoint.listener.proxy.process.wait(DEFAULT_TIMEOUT)


# TLS.


@pytest.mark.parametrize("endpoint", ["tls"], indirect=True)
def test_stalled_tls_handshake_is_closed_after_idle_timeout(endpoint):
    assert endpoint.start(**SHORT_TIMEOUTS).listener.send_raw("\x16\x03\x01").recv(1) == b""


@pytest.mark.parametrize("endpoint", ["tls"], indirect=True)
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_tls_session_ends_with_close_notify(endpoint, version):
    endpoint.context.maximum_version = version
    client = endpoint.start().connect(encode_request({"text": "ok"}, headers="Connection: close\r\n"))
    client.sock.suppress_ragged_eofs = False
    assert get_text(client.read_result()) == "ok"
    assert client.file.read() == b""


@pytest.mark.parametrize("endpoint", ["tls"], indirect=True)
def test_request_and_close_notify_may_arrive_with_tls_handshake(endpoint):
    sock = endpoint.start(CONNECTION_POLL_SECONDS=DEFAULT_TIMEOUT).listener.open_socket()
    incoming = ssl.MemoryBIO()
    outgoing = ssl.MemoryBIO()
    tls = endpoint.context.wrap_bio(incoming, outgoing, server_hostname="127.0.0.1")
    while not tls.version():
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            sock.sendall(outgoing.read())
            incoming.write(sock.recv(SOCKET_BUFFER_BYTES))
    tls.write(encode_request({"text": "ok"}))
    with contextlib.suppress(ssl.SSLWantReadError):
        tls.unwrap()
    sock.sendall(outgoing.read())
    while data := sock.recv(SOCKET_BUFFER_BYTES):
        incoming.write(data)
    assert tls.read(SOCKET_BUFFER_BYTES).startswith(b"HTTP/1.1 200 ")


# The listening socket.


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")
@pytest.mark.parametrize("endpoint", ["plain"], indirect=True)
def test_accepting_resumes_after_descriptors_run_out(proxy_env, endpoint):
    import resource

    proxy_env.setup_code = ""
    client = endpoint.start().connect(encode_request())
    client.read_result()
    pid = endpoint.listener.proxy.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    waiting_client = endpoint.connect(encode_request({"text": "ok"}))
    client.sock.sendall(encode_request())
    client.read_result()  # by now, the proxy has tried to accept
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert get_text(waiting_client.read_result()) == "ok"


def test_ipv6_loopback_address(listen):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback address")
    listener = listen(address="[::1]:0")
    assert listener.url == f"http://[::1]:{listener.port}/mcp"
    with contextlib.closing(http.client.HTTPConnection("::1", listener.port, timeout=DEFAULT_TIMEOUT)) as connection:
        assert get_text(listener.send(make_call({"text": "ok"}), connection=connection).message["result"]) == "ok"


def test_unencodable_address_is_usage_error(proxy_env):
    completed = proxy_env.run("--listen", "é..invalid:0", "--allow-plaintext")  # fails before any lookup
    assert completed.returncode == 2
    assert "cannot listen on" in completed.stderr
