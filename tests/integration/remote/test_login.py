"""The `login` and `logout` commands, and a serving proxy's behaviour without a valid login."""

import contextlib
import http.client
import shlex
import socket
import sys
from urllib.parse import urlsplit

import pytest
from integration.remote.fake_http_server import FakeForwardProxy, FakeHTTPServer, reserve_port, respond_with
from integration.remote.fake_oauth_server import (
    CLIENT,
    CLIENT_CREDENTIALS,
    FakeOAuthServer,
    LoginProcess,
    fetch_url,
    log_in,
)
from integration.remote.helpers import (
    any_transport,
    call_succeeds,
    get_call_error,
    is_outcome_unknown,
    start_listed_host,
)
from support import DEFAULT_TIMEOUT, wait_until


@any_transport
def test_login_hint_works_without_restart(proxy_env, issuer):
    proxy_env.env["BROWSER"] = f"sh -c 'touch {proxy_env.directory}/opened' %s"
    host = proxy_env.start_host()
    assert host.list_names() == [] and "login web" in host.hello["instructions"]
    message = get_call_error(host)
    assert "401" in message and not is_outcome_unknown(message)
    assert not issuer.requests and not (proxy_env.directory / "opened").exists()
    proxy_env.env["BROWSER"] = "true"
    log_in(proxy_env, issuer, [sys.executable, *shlex.split(message.partition("run: ")[2])[1:]])
    host.wait_for_notification("tools/list_changed")
    assert host.list_names() == ["web__echo"] and call_succeeds(host)


def test_first_call_after_login_succeeds(proxy_env, issuer, host_era):
    host = proxy_env.start_host(host_era)
    assert "login web" in get_call_error(host)
    log_in(proxy_env, issuer)
    assert call_succeeds(host)


def test_browser_callback_completes_login(proxy_env, issuer):
    opened = proxy_env.directory / "opened"
    proxy_env.env["BROWSER"] = f"""sh -c 'echo "$0" > {opened}' %s"""
    login = LoginProcess(proxy_env)
    wait_until(lambda: opened.exists() and opened.read_text().strip() == login.url)
    fetch_url(login.query["redirect_uri"].replace("callback", "favicon.ico"))
    assert fetch_url(issuer.approve(login.url)).status == 200
    assert login.finish() == 0
    assert issuer.wait_for_request("/registration").message["redirect_uris"] == [login.query["redirect_uri"]]
    assert call_succeeds(proxy_env.start_host())


def test_callback_connections_are_limited(proxy_env, issuer):
    login = LoginProcess(proxy_env, proxy_env.build_command("login", "web", constants={"MAX_CONNECTIONS": 8}))
    address = ("127.0.0.1", urlsplit(login.query["redirect_uri"]).port)
    try:
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_connection(address, DEFAULT_TIMEOUT)) for _ in range(9)]
            assert sockets[-1].recv(1) == b""
    finally:
        status = login.finish(issuer.approve(login.url))
    assert status == 0


def test_invalid_pasted_lines_are_ignored(proxy_env, issuer):
    login = LoginProcess(proxy_env)
    invalid_lines = ["", "hello", "http://[", login.url, issuer.approve(login.url, state="another")]
    assert login.finish(*invalid_lines, "  " + issuer.approve(login.url) + " \r") == 0, login.output
    assert len(issuer.get_requests("/token")) == 1


def test_concurrent_logins_use_separate_verifiers(proxy_env, issuer):
    first, second = LoginProcess(proxy_env), LoginProcess(proxy_env)
    assert first.query["code_challenge"] != second.query["code_challenge"]
    assert [login.finish(issuer.approve(login.url)) for login in (first, second)] == [0, 0]
    assert call_succeeds(proxy_env.start_host())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"iss": "https://other.invalid"}, "issuer"),
        ({"iss": None}, "issuer"),
        ({"code": None, "error": "access_denied"}, "access_denied"),
    ],
    ids=["another_issuer", "no_issuer", "denied"],
)
def test_invalid_callback_is_not_redeemed(proxy_env, issuer, changes, expected):
    login = LoginProcess(proxy_env)
    assert login.finish(issuer.approve(login.url, **changes)) == 1
    assert expected in login.output and not issuer.get_requests("/token")


def test_login_times_out(proxy_env, issuer):
    completed = proxy_env.run("login", "web", constants={"LOGIN_TIMEOUT": 0.1})
    assert completed.returncode == 1 and "again" in completed.stderr


def test_unrelated_requests_do_not_extend_login_timeout(proxy_env, issuer):
    def send_request_and_check_exit():
        with contextlib.suppress(OSError, http.client.HTTPException):
            fetch_url(login.query["redirect_uri"].replace("callback", "favicon.ico"))
        return login.process.poll() is not None

    login = LoginProcess(proxy_env, proxy_env.build_command("login", "web", constants={"LOGIN_TIMEOUT": 0.3}))
    try:
        wait_until(send_request_and_check_exit)
    finally:
        status = login.finish()
    assert status == 1 and "not finished within" in login.output


@pytest.mark.parametrize("key", ["client_id", "client_secret", "token_endpoint_auth_method"])
def test_registration_member_of_wrong_type_is_named(proxy_env, issuer, key):
    issuer.on("/registration", respond_with(201, {"client_id": "known", key: ["made-up"]}))
    completed = proxy_env.run("login", "web", constants={"LOGIN_TIMEOUT": 0})
    assert completed.returncode == 1 and f'"{key}" is not a string' in completed.stderr


def test_numeric_client_id_is_accepted(proxy_env, issuer):
    issuer.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_basic"]
    issuer.clients["42"] = "made-up-key"
    issuer.on("/registration", respond_with(201, {"client_id": 42, "client_secret": "made-up-key"}))
    assert log_in(proxy_env, issuer).query["client_id"] == "42"


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_configured_client_port_and_scopes_are_used(proxy_env, issuer, method):
    issuer.metadata["token_endpoint_auth_methods_supported"] = [method]
    with reserve_port() as reserved_socket:
        port = reserved_socket.getsockname()[1]
        issuer.mock.entry["oauth"] = {**CLIENT, "callbackPort": port, "scopes": ["write"]}
        query = log_in(proxy_env, issuer).query
    assert query["redirect_uri"] == f"http://localhost:{port}/callback"
    assert sorted(query["scope"].split()) == ["read", "write"]
    assert ("client_secret" in issuer.wait_for_request("/token").form) == (method == "client_secret_post")
    assert not issuer.get_requests("/registration")


@pytest.mark.parametrize("supported", [True, False])
def test_client_metadata_url_is_used_if_supported(proxy_env, issuer, supported):
    url = "https://client.invalid/mcproxy.json"
    issuer.clients[url] = None
    issuer.metadata["client_id_metadata_document_supported"] = supported
    issuer.mock.entry["oauth"] = {"clientMetadataUrl": url}
    assert (log_in(proxy_env, issuer).query["client_id"] == url) == supported


def test_step_up_requests_union_of_scopes(proxy_env, issuer):
    log_in(proxy_env, issuer)
    host = start_listed_host(proxy_env)
    for scope in ("write", "admin"):
        assert "login web" in get_call_error(host, scope=scope)
    assert call_succeeds(host)
    assert sorted(log_in(proxy_env, issuer).query["scope"].split()) == ["admin", "read", "write"]
    assert host.call("web__echo", scope="write") and host.call("web__echo", scope="admin")
    assert len(issuer.mock.tool_runs) == 3


def test_logout_removes_tokens_from_running_proxy(proxy_env, issuer):
    log_in(proxy_env, issuer)
    host = start_listed_host(proxy_env)
    assert proxy_env.run("logout", "web").returncode == 0
    assert "login web" in get_call_error(host)
    assert "Authorization" not in issuer.mock.wait_for_request("tools/call").headers
    assert not any("made-up" in file.read_text() for file in proxy_env.home.rglob("*") if file.is_file())
    assert proxy_env.run("logout", "web").returncode == 0


@pytest.mark.parametrize(
    ("document", "changes", "expected"),
    [
        ("protected", {"resource": "https://other.invalid/mcp"}, "another resource"),
        ("protected", {"authorization_servers": ["http://login.invalid"]}, "https"),
        ("metadata", {"issuer": "https://other.invalid"}, "another issuer"),
        ("metadata", {"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ("metadata", {"code_challenge_methods_supported": True}, "PKCE"),
        ("metadata", {"authorization_endpoint": "file:///made-up"}, "scheme"),
        ("metadata", {"registration_endpoint": "http://login.invalid/register"}, "https"),
    ],
)
def test_untrusted_metadata_stops_login(proxy_env, issuer, document, changes, expected):
    getattr(issuer, document).update(changes)
    completed = proxy_env.run("login", "web")
    assert (
        completed.returncode == 1
        and completed.stderr.startswith('mcproxy: server "web": ')
        and expected in completed.stderr
    )


def test_remote_server_cannot_name_loopback_issuer(proxy_env, web, close_later, certificate_authority):
    mock = web(
        entry={"caFile": certificate_authority.file}, tls=certificate_authority.create_context("DNS:far.invalid")
    )
    issuer, forward_proxy = close_later(FakeOAuthServer(mock)), close_later(FakeForwardProxy())
    forward_proxy.routes["far.invalid"], proxy_env.env["HTTPS_PROXY"] = mock.port, forward_proxy.origin
    mock.entry["url"] = issuer.protected["resource"] = "https://far.invalid/mcp"
    assert "not safe" in proxy_env.run("login", "web").stderr
    assert not issuer.requests


def test_token_request_rejects_cross_origin_redirect(proxy_env, issuer, close_later):
    other = close_later(FakeHTTPServer())
    issuer.mock.entry["oauth"] = CLIENT_CREDENTIALS
    issuer.on_every("/token", respond_with(307, Location=other.origin + "/token"))
    assert other.origin in proxy_env.run("login", "web").stderr
    assert not other.requests


def test_client_secret_is_not_sent_to_new_issuer(proxy_env, issuer, close_later):
    issuer.mock.entry["oauth"] = CLIENT_CREDENTIALS
    host = start_listed_host(proxy_env)
    new_issuer = close_later(FakeOAuthServer(issuer.mock))
    assert "issuer" in get_call_error(host)
    assert not new_issuer.get_requests("/token")
    proxy_env.run("logout", "web")
    assert call_succeeds(host)


def test_missing_registration_endpoint_names_client_id(proxy_env, issuer):
    del issuer.metadata["registration_endpoint"]
    assert "clientId" in proxy_env.run("login", "web").stderr


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"oauth": False}, "oauth"),
        ({"headers": {"authorization": "Bearer made-up"}}, "Authorization"),
        ({"url": "", "command": "true"}, "local"),
        ({"oauth": {"callbackPort": "any"}}, "callbackPort"),
        ({"oauth": {"grant": "client-credentials", **CLIENT}}, "grant"),
        ({"oauth": {"grant": "client_credentials", "clientSecret": "made-up"}}, "clientId"),
    ],
)
def test_invalid_login_config_is_usage_error(proxy_env, issuer, entry, expected):
    issuer.mock.entry.update(entry)
    completed = proxy_env.run("login", "web", constants={"LOGIN_TIMEOUT": 0.1})
    assert completed.returncode == 2 and expected in completed.stderr, completed.stderr


def test_login_refreshes_lists_of_running_proxy(proxy_env, issuer):
    log_in(proxy_env, issuer)
    host = start_listed_host(proxy_env)
    issuer.mock.tools = ["other_account"]
    log_in(proxy_env, issuer)
    wait_until(lambda: host.list_names() == ["web__other_account"], 10)


def test_idle_proxy_does_not_refresh_repeatedly(proxy_env, issuer):
    log_in(proxy_env, issuer)
    issuer.mock.on_every("POST", respond_with(401))
    host = proxy_env.start_host(constants={"CONFIG_POLL_INTERVAL": 0.05})
    assert "login web" in get_call_error(host)
    refresh_count = len(issuer.get_requests("/token"))
    for index in range(5):  # each reload proves that the proxy has polled its files, the login file included
        local_server = proxy_env.add_server(f"local{index}")
        proxy_env.save()
        wait_until(local_server.get_pids)
    assert len(issuer.get_requests("/token")) - refresh_count <= 2


@pytest.mark.parametrize("extra_scopes", [[], ["offline_access"]], ids=["not offered", "offered"])
def test_offline_access_is_requested_only_if_supported(proxy_env, issuer, extra_scopes):
    issuer.metadata["scopes_supported"] = ["read", "admin", *extra_scopes]
    assert sorted(log_in(proxy_env, issuer).query["scope"].split()) == [*extra_scopes, "read"]
