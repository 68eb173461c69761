"""Outgoing HTTP requests: headers, redirects, TLS and forward proxies."""

import base64

import pytest
from integration.remote.fake_http_server import FakeForwardProxy, FakeHTTPServer, respond_with
from integration.remote.helpers import (
    any_transport,
    call_succeeds,
    get_call_error,
    is_outcome_unknown,
    start_listed_host,
    streamable,
)
from support import parse_echo_result

import mcproxy

AUTH_ENTRY = {"headers": {"Authorization": "Bearer made-up-key"}}


@any_transport
def test_configured_headers_are_sent_verbatim(proxy_env, web, transport):
    headers = {"X-Zip": "007", "X-Flag": "true", "X-Json": '{"a": 1.10}', "X-Name": "Zoë 世界", "X-Cost": "$5"}
    proxy_env.env["NUMBER"] = "1e5"
    mock = web(transport, {"headers": {**headers, "X-Port": 8080, "X-Variable": "${NUMBER}"}})
    host = proxy_env.start_host()
    assert call_succeeds(host)
    host.close()
    for request in mock.requests:
        assert request.headers["User-Agent"] == f"mcproxy/{mcproxy.__version__}"
        for name, value in {**headers, "X-Port": "8080", "X-Variable": "1e5"}.items():
            assert request.headers[name].encode("latin-1").decode() == value


@streamable
def test_headers_override_user_agent_only(proxy_env, web, transport):
    mock = web(transport, {"headers": {"user-agent": "mine", "accept": "*/*", "mcp-protocol-version": "2024-11-05"}})
    assert call_succeeds(proxy_env.start_host())
    headers = mock.wait_for_request("tools/call").headers
    assert headers.get_all("User-Agent") == ["mine"]
    assert headers.get_all("Accept") == ["application/json, text/event-stream"]
    assert headers.get_all("MCP-Protocol-Version") in (["2025-11-25"], ["2026-07-28"])


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Authorization": "Bearer ${UNSET}"}, "UNSET"),
        ({"X-Key": "made-up\r\nX-Two: 2"}, "X-Key"),
        ({"A B": "c"}, "A B"),
    ],
)
def test_invalid_header_fails_before_any_request(proxy_env, web, headers, expected):
    mock = web(entry={"headers": headers})
    message = get_call_error(proxy_env.start_host())
    assert expected in message and "made-up" not in message
    assert not mock.requests


def test_url_credentials_are_sent_and_redacted(proxy_env, web):
    mock = web()
    mock.entry["url"] = mock.url.replace("//", "//me:pass%40word@") + "?api_key=made-up-key&a=b%2Fc"
    host = start_listed_host(proxy_env, "2025-11-25", "-v")
    call = mock.wait_for_request("initialize")
    assert call.headers["Authorization"] == "Basic " + base64.b64encode(b"me:pass@word").decode()
    assert call.target == "/mcp?api_key=made-up-key&a=b%2Fc"
    mock.stop()
    outputs = get_call_error(host) + host.stderr + proxy_env.run("check").stdout
    assert "pass%40word" not in outputs and "pass@word" not in outputs and "made-up-key" not in outputs


# Redirects


@any_transport
@pytest.mark.parametrize("code", [307, 308])
def test_same_origin_redirect_is_followed(proxy_env, web, transport, code):
    mock = web(transport, AUTH_ENTRY)
    mock.entry["url"] += "/old"
    mock.on_every("/mcp/old", respond_with(code, Location="../mcp" if code == 307 else mock.origin + "/mcp"))
    assert call_succeeds(proxy_env.start_host())
    assert {request.headers["Authorization"] for request in mock.requests} == {"Bearer made-up-key"}


def test_redirect_reuses_connection(proxy_env, web):
    mock = web("modern")
    mock.entry["url"] += "/"
    mock.on_every("/mcp/", respond_with(307, Location="/mcp"))
    host = start_listed_host(proxy_env)
    assert all(call_succeeds(host) for _ in range(60))
    assert len({request.connection for request in mock.get_requests("tools/call")}) <= 15


@any_transport
def test_cross_origin_redirect_is_rejected(proxy_env, web, close_later, transport):
    other = close_later(FakeHTTPServer())
    web(transport, AUTH_ENTRY).on_every(None, respond_with(307, Location=other.origin + "/mcp"))
    assert other.origin in get_call_error(proxy_env.start_host())
    assert not other.requests


@pytest.mark.parametrize("code", [301, 302, 303])
def test_post_is_not_resent_after_301_302_303(proxy_env, web, code):
    mock = web()
    mock.on("tools/call", respond_with(code, Location="/mcp"))
    assert str(code) in get_call_error(start_listed_host(proxy_env))
    assert len(mock.get_requests("tools/call")) == 1


@pytest.mark.parametrize("location", ["http://[bad", "http://127.0.0.1:port/"])
def test_invalid_redirect_location_is_reported(proxy_env, web, location):
    web().on("tools/call", respond_with(307, Location=location))
    message = get_call_error(proxy_env.start_host())
    assert "Location" in message and not is_outcome_unknown(message)


def test_redirect_loop_fails(proxy_env, web):
    web().on_every("tools/call", respond_with(307, Location="/mcp"))
    message = get_call_error(proxy_env.start_host())
    assert "redirect" in message and not is_outcome_unknown(message)


@pytest.mark.parametrize("entry", [{}, {"type": "sse"}], ids=["found", "given"])
def test_cross_origin_sse_endpoint_is_rejected(proxy_env, web, close_later, host_era, entry):
    forward_proxy, mock = close_later(FakeHTTPServer()), web("sse", {**AUTH_ENTRY, **entry})
    proxy_env.env["HTTP_PROXY"] = forward_proxy.origin  # it would receive any request to other.invalid
    mock.on_every("GET", lambda request: mock.open_stream(request, "event: endpoint\ndata: //other.invalid/m\n\n"))
    assert "http://other.invalid" in get_call_error(proxy_env.start_host(host_era))
    assert not forward_proxy.requests and not mock.get_requests("/m")


@pytest.mark.parametrize("has_port", [True, False], ids=["port", "default_port"])
def test_redirect_to_http_on_same_host_keeps_tls(proxy_env, web, add_proxied_server, certificate_authority, has_port):
    if has_port:
        mock = web(entry={"caFile": certificate_authority.file}, tls=certificate_authority.create_context())
    else:
        mock, forward_proxy = add_proxied_server(secure=True)
        proxy_env.env["HTTPS_PROXY"] = forward_proxy.origin
    mock.on_every("/mcp/", respond_with(307, Location=mock.entry["url"].replace("https:", "http:")))
    mock.entry["url"] += "/"
    assert call_succeeds(proxy_env.start_host())


# TLS


@any_transport
def test_ca_file_is_trusted(proxy_env, web, certificate_authority, transport):
    web(transport, {"caFile": certificate_authority.file}, tls=certificate_authority.create_context())
    host = proxy_env.start_host()
    ids = [host.start_call("web__echo", n=n, filler="x" * 5000) for n in range(40)]
    assert [parse_echo_result(host.wait_for_result(id))["n"] for id in ids] == list(range(40))


@pytest.mark.parametrize("transport", ["legacy", "ws"])
@pytest.mark.parametrize(
    ("certificate", "trusted", "expected"),
    [({}, False, "caFile"), ({"name": "DNS:other.invalid"}, True, "mismatch"), ({"days": -1}, True, "expired")],
    ids=["unknown_authority", "another_name", "expired"],
)
def test_invalid_certificate_is_rejected(
    proxy_env, web, certificate_authority, transport, certificate, trusted, expected
):
    mock = web(
        transport,
        {"caFile": certificate_authority.file} if trusted else {},
        tls=certificate_authority.create_context(**certificate),
    )
    message = get_call_error(proxy_env.start_host())
    assert "certificate" in message and expected in message
    assert not mock.requests


def test_ca_file_applies_to_one_server(proxy_env, web, certificate_authority):
    mock = web(tls=certificate_authority.create_context())
    proxy_env.config["mcpServers"]["other"] = {"url": mock.url, "caFile": certificate_authority.file}
    host = proxy_env.start_host()
    assert call_succeeds(host, "other__echo")
    assert "certificate" in get_call_error(host)


def test_ssl_cert_file_is_trusted(proxy_env, web, certificate_authority):
    web(tls=certificate_authority.create_context())
    proxy_env.env["SSL_CERT_FILE"] = certificate_authority.file
    assert call_succeeds(proxy_env.start_host())


@pytest.mark.parametrize("name", ["missing.pem", "config.json"])
def test_unusable_ca_file_is_named(proxy_env, web, certificate_authority, name):
    web(entry={"caFile": name}, tls=certificate_authority.create_context())
    assert str(proxy_env.directory / name) in get_call_error(proxy_env.start_host())


# Proxies


@pytest.fixture
def add_proxied_server(web, close_later, certificate_authority):
    """A function that starts a server named far.invalid and the forward proxy that routes to it."""

    def add_server(transport="legacy", secure=False):
        forward_proxy = close_later(FakeForwardProxy())
        mock = web(
            transport,
            {"caFile": certificate_authority.file},
            tls=certificate_authority.create_context("DNS:far.invalid") if secure else None,
        )
        mock.entry.update(AUTH_ENTRY, url=mock.url.replace(f"127.0.0.1:{mock.port}", "far.invalid"))
        forward_proxy.routes["far.invalid"] = mock.port
        return mock, forward_proxy

    return add_server


@any_transport
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_scheme_proxy_alone_gets_proxy_credentials(proxy_env, add_proxied_server, transport, secure):
    mock, forward_proxy = add_proxied_server(transport, secure)
    proxy_env.env["HTTPS_PROXY" if secure else "http_proxy"] = forward_proxy.origin.replace("//", "//me:p%40ss@")
    assert call_succeeds(proxy_env.start_host())
    for request in forward_proxy.requests:
        assert request.headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
        assert (
            (request.http_method == "CONNECT") == (secure or transport == "ws") != ("Authorization" in request.headers)
        )
    for request in mock.requests:
        assert request.headers["Host"] == "far.invalid" and "Proxy-Authorization" not in request.headers


def test_all_proxy_needs_no_scheme(proxy_env, add_proxied_server):
    proxy_env.env["ALL_PROXY"] = f"127.0.0.1:{add_proxied_server(secure=True)[1].port}"
    assert call_succeeds(proxy_env.start_host())


@pytest.mark.parametrize("names", ["far.invalid", "a.invalid, .invalid", "*"])
def test_no_proxy_bypasses_proxy(proxy_env, add_proxied_server, names):
    _, forward_proxy = add_proxied_server()
    proxy_env.env.update(HTTP_PROXY=forward_proxy.origin, NO_PROXY=names)
    assert "far.invalid was looked up" in get_call_error(proxy_env.start_host())  # raised by offline/sitecustomize.py
    assert not forward_proxy.requests


@pytest.mark.parametrize(
    ("no_proxy", "direct_hosts", "proxied_hosts"),
    [
        (
            "10.0.0.0/8,192.0.2.0/25,*.corp.test",
            ["192.0.2.7", "192.0.2.127:8443", "a.corp.test", "a.b.CORP.test"],
            ["192.0.2.128", "notcorp.test", "corp.test.invalid", "10.invalid"],
        ),
        ("2001:db8::/48, [2001:db8:1::1]", ["[2001:db8::5]", "[2001:db8:1::1]"], ["[2001:db8:1::2]", "192.0.2.7"]),
        ("a.test:8080,192.0.2.7,bad/99,,b.test", ["a.test:8080", "192.0.2.7", "x.b.test"], ["a.test:81", "ab.test"]),
        ("a.test,*", ["b.test"], []),
    ],
    ids=["cidr_and_wildcard", "ipv6", "ports_and_invalid_items", "asterisk_in_list"],
)
def test_no_proxy_patterns(proxy_env, close_later, no_proxy, direct_hosts, proxied_hosts):
    """The addresses are reserved for documentation, and offline/sitecustomize.py fails each direct connection."""
    forward_proxy = close_later(FakeHTTPServer())
    proxy_env.env.update(HTTP_PROXY=forward_proxy.origin, NO_PROXY=no_proxy)
    authorities = [*direct_hosts, *proxied_hosts]
    for index, authority in enumerate(authorities):
        proxy_env.config["mcpServers"][f"web{index}"] = {"url": f"http://{authority}/{index}"}
    assert proxy_env.run("check").stdout.count("was looked up") == len(direct_hosts)
    assert {authorities[int(request.path[1:])] for request in forward_proxy.requests} == set(proxied_hosts)


@pytest.mark.parametrize("name", ["127.0.0.1", "LocalHost"])
def test_loopback_is_never_proxied(proxy_env, web, close_later, name):
    forward_proxy, mock = close_later(FakeForwardProxy()), web()
    mock.entry["url"] = mock.url.replace("127.0.0.1", name)
    proxy_env.env.update(HTTP_PROXY=forward_proxy.origin, ALL_PROXY=forward_proxy.origin)
    assert call_succeeds(proxy_env.start_host())
    assert not forward_proxy.requests


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("failure", ["down", "refusing", "socks"])
def test_proxy_failure_names_proxy(proxy_env, add_proxied_server, secure, failure):
    _, forward_proxy = add_proxied_server(secure=secure)
    proxy_env.env["ALL_PROXY"] = (
        f"{'socks5' if failure == 'socks' else 'http'}://me:made-up@127.0.0.1:{forward_proxy.port}"
    )
    forward_proxy.stop() if failure == "down" else forward_proxy.on_every(None, respond_with(407))
    message = get_call_error(proxy_env.start_host())
    assert "proxy" in message and "made-up" not in message
