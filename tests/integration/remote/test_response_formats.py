"""Responses as gateways and non-conforming servers send them: codings, interim responses and other framings."""

import gzip
import json
import threading
import zlib

import pytest
from integration.remote.fake_http_server import respond_with, to_bytes
from integration.remote.fake_mcp_server import make_error, make_notification
from integration.remote.fake_oauth_server import log_in
from integration.remote.helpers import (
    call_succeeds,
    get_call_error,
    get_error_message,
    is_outcome_unknown,
    start_listed_host,
    streamable,
)
from support import DEFAULT_TIMEOUT, META, get_text
from support.processes import get_peak_memory

JSON, EVENT_STREAM = "application/json", "text/event-stream"
CODINGS = {  # a Content-Encoding value, and the `wbits` that select its format in zlib
    "gzip": ("gzip", 31),
    "x_gzip": ("X-GZIP", 31),
    "deflate": ("deflate", 15),
    "raw_deflate": ("deflate", -15),
}


def reply_gzipped(request, status, body):
    request.reply(status, gzip.compress(to_bytes(body)), {"Content-Type": JSON, "Content-Encoding": "gzip"})


def make_progress(request):
    return make_notification("progress", progressToken=request.params["_meta"]["progressToken"], progress=1)


def assert_progress_precedes_response(host, progress_received):
    """Call a tool whose handler sends progress and then waits for the event `progress_received`."""
    id = host.send_request("tools/call", {"name": "web__echo", "_meta": {"progressToken": "token"}})
    assert host.wait_for_notification("progress") == {"progressToken": "token", "progress": 1}
    progress_received.set()
    assert get_text(host.wait_for_result(id)) == "finished"


# Content codings


@pytest.mark.parametrize("coding", CODINGS)
def test_compressed_json_is_decoded(proxy_env, web, coding):
    mock, (name, wbits), text = web("modern"), CODINGS[coding], "large " * 200_000

    def handle_call(request):
        body = zlib.compress(to_bytes(mock.make_text_response(request, text)), wbits=wbits)
        request.reply(200, body, {"Content-Type": JSON, "Content-Encoding": name})

    mock.on_every("tools/call", handle_call)
    host = proxy_env.start_host()
    assert [get_text(host.call("web__echo")) == text for _ in range(2)] == [True, True]


@pytest.mark.parametrize("coding", ["gzip", "raw_deflate"])
def test_compressed_event_stream_is_decoded_incrementally(proxy_env, web, coding):
    mock, (name, wbits), progress_received = web(), CODINGS[coding], threading.Event()

    def handle_call(request):
        compressor = zlib.compressobj(wbits=wbits)
        request.start_stream({"Content-Type": EVENT_STREAM, "Content-Encoding": name})
        for message in (make_progress(request), mock.make_text_response(request, "finished")):
            data = compressor.compress(b"data: %s\n\n" % to_bytes(message)) + compressor.flush(zlib.Z_SYNC_FLUSH)
            request.write_chunk(data[:1])
            request.write_chunk(data[1:])
            progress_received.wait(DEFAULT_TIMEOUT)

    mock.on("tools/call", handle_call)
    assert_progress_precedes_response(proxy_env.start_host(), progress_received)


def test_zstd_is_decoded_where_python_supports_it(proxy_env, web):
    zstd, mock = pytest.importorskip("compression.zstd"), web()

    def handle_call(request):
        body = zstd.compress(to_bytes(mock.handle_message(request)))
        request.reply(200, body, {"Content-Type": JSON, "Content-Encoding": "zstd"})

    mock.on("tools/call", handle_call)
    host = proxy_env.start_host()
    if proxy_env.run_command([*proxy_env.python, "-c", "import sys; exit(sys.version_info >= (3, 14))"]).returncode:
        assert call_succeeds(host)
    else:
        assert "Python 3.14" in get_call_error(host)


def test_compressed_error_body_is_decoded(proxy_env, web):
    web().on("tools/call", lambda request: reply_gzipped(request, 400, make_error(request.id, -32602, "Bad region")))
    assert get_error_message(proxy_env.start_host()) == "Bad region"


def test_compressed_oauth_responses_are_decoded(proxy_env, issuer):
    issuer.on_every("GET", lambda request: reply_gzipped(request, 200, issuer.metadata))
    issuer.on_every("/token", lambda request: reply_gzipped(request, *issuer.redeem(request)))
    log_in(proxy_env, issuer)
    assert call_succeeds(proxy_env.start_host())


def test_size_limit_applies_to_decoded_bytes(proxy_env, web):
    mock = web()
    mock.on("tools/call", lambda request: reply_gzipped(request, 200, mock.make_text_response(request, "x" * 10**8)))
    host = start_listed_host(proxy_env, "2025-11-25", "--max-message-mb", 1)
    peak_before = get_peak_memory(host.process.pid)
    assert "--max-message-mb" in get_call_error(host)
    assert get_peak_memory(host.process.pid) < 2 * peak_before
    assert call_succeeds(host)


@pytest.mark.parametrize("coding", ["br", "gzip"], ids=["unsupported", "corrupt"])
def test_undecodable_body_names_content_encoding(proxy_env, web, coding):
    web().on("tools/call", respond_with(200, b"\x1f\x8b\xff" * 9, Content_Type=JSON, Content_Encoding=coding))
    host = proxy_env.start_host()
    message = get_call_error(host)
    assert "Content-Encoding" in message and is_outcome_unknown(message)
    assert call_succeeds(host)


@pytest.mark.parametrize(("coding", "module_name"), [("gzip", "gzip"), ("zstd", "compression.zstd")])
def test_truncated_compressed_body_is_rejected(proxy_env, web, coding, module_name):
    body = pytest.importorskip(module_name).compress(b'{"jsonrpc":"2.0","result":{"content":[')[:-4]
    web().on("tools/call", respond_with(200, body, Content_Type=JSON, Content_Encoding=coding))
    message = get_call_error(proxy_env.start_host())
    assert "Content-Encoding" in message and is_outcome_unknown(message)


# Interim responses


@pytest.mark.parametrize("transport", ["legacy", "modern", "sse", "ws"])
def test_interim_responses_are_skipped(proxy_env, web, transport):
    mock = web(transport)

    def send_interim_responses(request):
        if transport != "ws" or not request.message:
            heads = [request.format_head(status, {"Link": "</a.css>; rel=preload"}) for status in (103, 100, 102, 103)]
            request.write(b"".join(heads))

    mock.intercept = send_interim_responses
    host = proxy_env.start_host()
    assert call_succeeds(host) and call_succeeds(host)
    assert len(mock.tool_runs) == 2


# Wrong content types


@streamable
def test_body_is_parsed_by_content(proxy_env, web, transport):
    mock = web(transport)
    host = start_listed_host(proxy_env)
    cases = [(content_type, "%s") for content_type in (EVENT_STREAM, "text/plain", "application/json-rpc", None)]
    cases += [(EVENT_STREAM, "\r\n %s\n"), (JSON, "event: message\ndata: %s\n\n"), ("text/plain", "data: %s\n\n")]
    for content_type, template in cases:
        headers = {"Content-Type": content_type} if content_type else {}

        def handle_call(request, headers=headers, template=template):
            request.reply(200, template % json.dumps(mock.handle_message(request)), headers)

        mock.on("tools/call", handle_call)
        assert call_succeeds(host), (content_type, template)


# JSON lines


@streamable
@pytest.mark.parametrize(("content_type", "line_end"), [(JSON, "\n"), ("application/x-ndjson", "\r\n")])
def test_json_lines_are_streamed(proxy_env, web, transport, content_type, line_end):
    mock, progress_received = web(transport), threading.Event()

    def handle_call(request):
        request.write_chunk(json.dumps(make_progress(request)) + line_end, content_type)
        progress_received.wait(DEFAULT_TIMEOUT)
        request.write_chunk(mock.make_text_response(request, "finished"))

    mock.on("tools/call", handle_call)
    assert_progress_precedes_response(proxy_env.start_host(), progress_received)


def test_json_lines_listen_stream_delivers_list_changes(proxy_env, web, host_era):
    mock = web("modern")
    mock.ttl_ms = 600_000

    def write_line(request, name, **params):
        message = make_notification(name, **params, _meta={META + "subscriptionId": request.id})
        request.write_chunk(json.dumps(message) + "\n", JSON)

    def handle_listen(request):
        write_line(request, "subscriptions/acknowledged", notifications=request.params["notifications"])
        mock.open_stream(request, b"")

    mock.on_every("subscriptions/listen", handle_listen)
    host = start_listed_host(proxy_env, host_era)
    host.listen(toolsListChanged=True)
    stream = mock.wait_for_stream()
    mock.tools.append("new")
    write_line(stream, "tools/list_changed")
    host.wait_for_notification("tools/list_changed")
    assert host.list_names() == ["web__echo", "web__new"]


def test_multiline_json_with_complete_inner_line_is_one_message(proxy_env, web):
    template = '{"jsonrpc":"2.0","id":%d,"result":{"content":[\n{"type":"text","text":"} {"}\n]}}\n'
    web().on("tools/call", lambda request: request.reply(200, template % request.id, {"Content-Type": JSON}))
    assert get_text(proxy_env.start_host().call("web__echo")) == "} {"


# Responses on the GET stream


@pytest.mark.parametrize("first", ["202", "response"])
def test_accepted_request_gets_response_on_get_stream(proxy_env, web, first):
    mock = web()

    def respond_on_get_stream(request):
        if first == "202":
            request.reply(202)
        mock.send(mock.wait_for_stream(), mock.handle_message(request))
        if first == "response":
            request.reply(202)

    mock.on_every("tools/list", respond_on_get_stream)
    mock.on_every("tools/call", respond_on_get_stream)
    host = proxy_env.start_host()
    assert host.list_names() == ["web__echo"] and call_succeeds(host) and call_succeeds(host)
    assert len(mock.tool_runs) == 2


def test_accepted_request_waits_for_late_response(proxy_env, web):
    mock = web()
    host = start_listed_host(proxy_env)
    mock.on("tools/call", respond_with(202, "Accepted"))
    id = host.start_call("web__echo")
    call = mock.wait_for_request("tools/call")
    assert call_succeeds(host)
    mock.send(mock.wait_for_stream(), mock.make_text_response(call, "late"))
    assert get_text(host.wait_for_result(id)) == "late"


@pytest.mark.parametrize("outage", ["refused", "503"])
def test_accepted_request_fails_if_get_stream_cannot_be_resumed(proxy_env, web, outage):
    mock = web()
    host = start_listed_host(proxy_env, constants={"MAX_RESUME_ATTEMPTS": 2})
    mock.on("tools/call", respond_with(202))
    id = host.start_call("web__echo")
    mock.wait_for_request("tools/call")
    mock.wait_for_stream().write_event(make_notification("message", level="info", data="sent"), id="7", retry=10)
    host.wait_for_notification("message")
    assert call_succeeds(host)
    mock.on_every("GET", respond_with(503))
    mock.stop() if outage == "refused" else mock.wait_for_stream().drop_connection()
    assert is_outcome_unknown(host.wait_for_response(id)["error"]["message"])


@pytest.mark.parametrize("stream_state", ["absent", "lost", "session_lost"])
def test_accepted_request_fails_without_get_stream(proxy_env, web, stream_state):
    mock = web()
    if stream_state == "absent":
        mock.on_every("GET", respond_with(405))
    host = start_listed_host(proxy_env)

    def accept_and_drop_stream(request):
        request.reply(202)
        if stream_state != "absent":
            mock.on("GET", respond_with(405 if stream_state == "lost" else 404))
            mock.wait_for_stream().drop_connection()

    mock.on("tools/call", accept_and_drop_stream)
    assert is_outcome_unknown(get_call_error(host))
    assert len(mock.get_requests("tools/call")) == 1
