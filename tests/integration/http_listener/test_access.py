"""Access control under `--listen`: the address, the token, TLS, Origin and Host."""

import http.client
import json
import re
import ssl
from pathlib import Path

import pytest
from integration.http_listener.listener import INITIALIZE, TOKEN, make_modern_request
from support import DEFAULT_TIMEOUT, MODERN, parse_echo_result

CALL = make_modern_request("tools/call", name="mail__echo")
BIND_LOOPBACK_SETUP = """
import socket, sys

class Socket(socket.socket):
    def bind(self, address):
        print("bind address", repr(address[0]), file=sys.stderr)
        super().bind(("::1" if self.family == socket.AF_INET6 else "127.0.0.1", address[1]))

socket.socket = Socket
"""


@pytest.fixture(autouse=True)
def mail(proxy_env):
    """Make every bind use loopback, so that no test opens an external port, even if a check is broken."""
    proxy_env.setup_code = BIND_LOOPBACK_SETUP
    return proxy_env.add_server("mail", MODERN)


def find_token_file(proxy_env, listener):
    state_pattern = re.escape(proxy_env.env["XDG_STATE_HOME"])
    return Path(listener.proxy.wait(lambda: re.search(state_pattern + r"[\w/.-]*\w", listener.proxy.stderr))[0])


def open_tls_connection(listener, certificate):
    context = ssl.create_default_context(cafile=certificate)
    listener.connections.append(
        http.client.HTTPSConnection("127.0.0.1", listener.port, timeout=DEFAULT_TIMEOUT, context=context)
    )
    return listener.connections[-1]


def test_bare_port_binds_loopback(listen):
    listener = listen()
    assert re.findall("bind address (.*)", listener.proxy.stderr) == ["'127.0.0.1'"]
    assert listener.url == f"http://127.0.0.1:{listener.port}/mcp"


def test_stdio_is_unused(listen):
    listener = listen()
    listener.proxy.process.stdin.close()
    assert parse_echo_result(listener.send(CALL).message["result"])["server"] == "mail"
    assert listener.proxy.lines == []


@pytest.mark.parametrize(
    "authorization", [None, "", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer é", TOKEN]
)
def test_invalid_token_starts_no_server(listen, mail, authorization):
    response = listen().send(CALL, {"Authorization": authorization})
    assert response.status == 401
    assert response.headers["WWW-Authenticate"].startswith("Bearer")
    assert mail.get_pids() == []


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
def test_session_id_does_not_replace_token(listen, method):
    listener = listen()
    headers = {**listener.open_session(), "Authorization": None}
    assert listener.send(INITIALIZE if method == "POST" else None, headers, method=method).status == 401


def test_bearer_scheme_is_case_insensitive(listen):
    assert listen().send(CALL, {"Authorization": f"bearer {TOKEN}"}).status == 200


def test_generated_token_is_private_and_persistent(proxy_env, listen):
    first = listen(token=None)
    token_file = find_token_file(proxy_env, first)
    first.stop()
    assert token_file.stat().st_mode & 0o077 == 0
    token = token_file.read_text().strip()
    assert len(token) >= 32

    second = listen(token=None)
    assert second.send(CALL, {"Authorization": None}).status == 401
    assert second.send(CALL, {"Authorization": f"Bearer {token}"}).status == 200


def test_empty_token_does_not_disable_auth(proxy_env, listen):
    proxy_env.env["MCPROXY_TOKEN"] = ""
    first = listen(token=None)
    find_token_file(proxy_env, first).write_text("\n")
    for listener in (first, listen(token=None)):
        assert [
            listener.send(CALL, {"Authorization": authorization}).status for authorization in (None, "Bearer ")
        ] == [401, 401]


def test_token_is_not_disclosed(proxy_env, listen):
    listener = listen("-v")
    process_info = parse_echo_result(listener.connect_host().call("mail__run", do=[{"environment": None}]))
    listener.stop()
    assert TOKEN not in json.dumps(process_info)
    assert TOKEN not in listener.proxy.stderr
    assert not [file for file in proxy_env.home.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


def test_no_auth_needs_no_token(listen):
    assert listen("--no-auth", token=None).send(CALL, {"Authorization": None}).status == 200


@pytest.mark.parametrize(
    "flags, expected_text",
    [
        (["0.0.0.0:0"], "--tls-cert"),
        (["[::]:0"], "--allow-plaintext"),
        (["0.0.0.0:0", "--no-auth", "--allow-plaintext"], "--no-auth"),
        (["eighty"], "--listen"),
        (["70000"], "70000"),
        (["0", "--tls-cert", "absent.pem"], "absent.pem"),
    ],
)
def test_invalid_flags_are_rejected(proxy_env, flags, expected_text):
    completed = proxy_env.run("--listen", *flags)
    assert completed.returncode == 2
    assert expected_text in completed.stderr.splitlines()[-1]
    assert not re.search("Traceback|bind address '(0.0.0.0|::)'", completed.stderr)


def test_bind_error_names_port(proxy_env, listen):
    port = listen().port
    completed = proxy_env.run("--listen", port)
    assert completed.returncode in (1, 2)
    assert str(port) in completed.stderr and "Traceback" not in completed.stderr


def test_external_address_checks_token_and_origin(listen):
    listener = listen("--allow-plaintext", address="0.0.0.0:0")
    assert "bind address '0.0.0.0'" in listener.proxy.stderr
    host_header = {"Host": f"remote.example:{listener.port}"}
    assert listener.send(CALL, host_header).status == 200
    assert listener.send(CALL, {**host_header, "Authorization": None}).status == 401
    assert listener.send(CALL, {**host_header, "Origin": "http://page.example"}).status == 403


def test_tls_on_external_address(listen, certificate):
    listener = listen("--tls-cert", certificate, address="0.0.0.0:0")
    assert listener.url.startswith("https://")
    response = listener.send(CALL, connection=open_tls_connection(listener, certificate))
    assert parse_echo_result(response.message["result"])["server"] == "mail"


def test_failed_tls_handshake_blocks_no_client(listen, certificate):
    listener = listen("--tls-cert", certificate)
    listener.open_socket()  # never starts its TLS handshake
    with pytest.raises((OSError, http.client.HTTPException)):
        listener.send(CALL)
    assert listener.send(CALL, connection=open_tls_connection(listener, certificate)).status == 200


def test_tls_disconnect_cancels_request(listen, certificate, mail):
    listener = listen("--tls-cert", certificate)
    request = make_modern_request("tools/call", name="mail__run", arguments={"do": [{"hang": None}]})
    connection = listener.start_request(request, connection=open_tls_connection(listener, certificate))
    call = mail.wait("tools/call")
    connection.close()
    assert mail.wait("notifications/cancelled")["params"]["requestId"] == call["id"]


def test_stdio_proxy_connects_with_ca_file(proxy_env, listen, certificate):
    listener = listen("--tls-cert", certificate)
    entry = {"url": listener.url, "caFile": str(certificate), "headers": {"Authorization": f"Bearer {TOKEN}"}}
    proxy_env.config_file = proxy_env.directory / "downstream.json"  # the listener would reload its own file
    proxy_env.config = {"mcpServers": {"remote": entry}}
    assert parse_echo_result(proxy_env.start_host().call("remote__mail__echo", to="x"))["arguments"] == {"to": "x"}


@pytest.mark.parametrize("flags", [[], ["--no-auth"]])
def test_foreign_origin_or_host_is_rejected(listen, mail, flags):
    listener = listen(*flags)
    names = ["page.example", f"page.example:{listener.port}", "localhost.page.example", "127.0.0.1.page.example"]
    names += ["127.999.1.1", "127.0.0.256", "127.0.0.08"]
    for origin in ["null", "http://[", "http://localhost@page.example", *(f"http://{name}" for name in names)]:
        assert listener.send(CALL, {"Origin": origin}).status == 403, origin
    for name in [*names, "["]:
        assert listener.send(CALL, {"Host": name}).status in (400, 403, 421), name
    for method in ("GET", "DELETE"):
        assert listener.send(None, {"Origin": "http://page.example"}, method=method).status == 403
    assert mail.get_pids() == []


def test_loopback_names_are_accepted(listen):
    listener = listen()
    for name in ("127.0.0.1", "localhost", "LOCALHOST", "[::1]"):
        authority = f"{name}:{listener.port}"
        assert listener.send(CALL, {"Host": authority, "Origin": f"http://{authority}"}).status == 200, name
