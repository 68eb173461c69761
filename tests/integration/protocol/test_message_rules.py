"""The specification's message rules that a proxy can violate even when the host and the server both follow them."""

import pytest
from support import LEGACY, MODERN, get_text, parse_echo_result, wait_until
from support.messages import SAMPLE, expect_rpc_error, make_form_request, make_run_params


@pytest.mark.parametrize(("era", "names"), [(MODERN, ["a__first", "a__second"]), (LEGACY, ["a__first"])])
def test_empty_cursor_ends_only_legacy_list(proxy_env, era, names):
    first, second = ({"tools": [{"name": name, "inputSchema": {"type": "object"}}]} for name in ("first", "second"))
    pages = f"job.do_result({second} if 'cursor' in job.params else dict({first}, nextCursor=''))"
    proxy_env.add_server("a", era, on={"tools/list": [{"python": pages}]})
    assert proxy_env.start_host().list_names() == names


def test_progress_increases_across_rounds(proxy_env):
    def make_progress_step(*numbers):
        return {"python": f"for number in {numbers}['requestState' in job.params]: job.do_progress(number)"}

    proxy_env.add_server("a", MODERN, on={"tools/call": [make_progress_step([1, 2], [1, 2, 3])]})
    host = proxy_env.start_host(LEGACY)
    host.request("tools/call", make_run_params("a", {"ask": make_form_request()}, _meta={"progressToken": "p"}))
    assert [params["progress"] for params in host.get_notifications("progress")] == [1, 2, 3]


@pytest.mark.parametrize("era", [LEGACY, MODERN])
def test_tool_choice_requires_sampling_tools(proxy_env, era):
    proxy_env.add_server("a")
    host = proxy_env.start_host(era)
    input_request = {**SAMPLE, "params": {**SAMPLE["params"], "toolChoice": {"mode": "none"}}}
    assert "error" in parse_echo_result(host.call("a__run", do=[{"ask": input_request}]))["answers"][0]
    assert host.input_requests == []


@pytest.mark.parametrize("era", [LEGACY, MODERN])
def test_null_tools_do_not_require_sampling_tools(proxy_env, era):
    proxy_env.add_server("a")
    host = proxy_env.start_host(era)
    host.call("a__run", do=[{"ask": {**SAMPLE, "params": {**SAMPLE["params"], "tools": None, "toolChoice": None}}}])
    assert [input_request["params"] for input_request in host.input_requests] == [SAMPLE["params"]]


def test_retry_without_capability_fails_input_request(proxy_env):
    proxy_env.add_server("a")
    host, params = proxy_env.start_host(MODERN), make_run_params("a", {"ask": make_form_request()})
    state = host.wait_for_result(host.send_request("tools/call", params))["requestState"]
    host.capabilities = {}
    result = host.wait_for_result(host.send_request("tools/call", {**params, "requestState": state}))
    assert result["resultType"] == "complete" and "error" in parse_echo_result(result)["answers"][0]


def test_url_elicitation_error_names_missing_capability(proxy_env):
    proxy_env.add_server("a")
    elicitation = {"mode": "url", "message": "Sign in", "url": "https://made-up.invalid/", "elicitationId": "1"}
    url_required_error = {"code": -32042, "message": "Sign in first", "data": {"elicitations": [elicitation]}}
    error = expect_rpc_error(
        proxy_env.start_host(MODERN, capabilities={}).call, "a__run", do=[{"error": url_required_error}]
    )
    assert error.code == -32021
    assert error.data == {"elicitations": [elicitation], "requiredCapabilities": {"elicitation": {"url": {}}}}


@pytest.mark.parametrize("message", [{"id": 9, "method": "ping"}, {"id": 9, "method": "ping", "params": []}])
def test_modern_server_receives_no_response(proxy_env, message):
    server = proxy_env.add_server("a", MODERN)
    host = proxy_env.start_host(MODERN)
    assert get_text(host.call("a__run", do=[{"send": message}, {"text": "done"}])) == "done"
    host.call("a__echo")
    assert all("method" in message for message in server.get_received())


def test_server_cancelled_stream_is_not_cancelled_again(proxy_env):
    server = proxy_env.add_server("a", MODERN)
    host = proxy_env.start_host(MODERN)
    id = server.wait("subscriptions/listen")["id"]
    host.call("a__run", do=[{"send": {"method": "notifications/cancelled", "params": {"requestId": id}}}])
    wait_until(lambda: len(server.get_received("subscriptions/listen")) == 2)
    assert server.get_received("notifications/cancelled") == []


@pytest.mark.parametrize("flags", [(), ("--search",)])
@pytest.mark.parametrize(("declared", "missing"), [({}, {}), ({"elicitation": {"url": {}}}, {"form": {}})])
def test_confirm_error_names_missing_capability(proxy_env, flags, declared, missing):
    server = proxy_env.add_server("a", entry={"confirm": True})
    error = expect_rpc_error(proxy_env.start_host(MODERN, *flags, capabilities=declared).call, "a__echo")
    assert (error.code, error.data) == (-32021, {"requiredCapabilities": {"elicitation": missing}})
    assert "confirm" in str(error) and server.get_run_count() == 0


TEXT_BLOCK = {"type": "text", "text": "sampled"}
AUDIO_BLOCK = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}


@pytest.mark.parametrize("era", [LEGACY, MODERN])
@pytest.mark.parametrize(
    ("revision", "content", "expected"),
    [
        ("2025-06-18", [TEXT_BLOCK], TEXT_BLOCK),
        ("2025-06-18", [TEXT_BLOCK, AUDIO_BLOCK], None),
        ("2024-11-05", AUDIO_BLOCK, None),
        ("2025-03-26", AUDIO_BLOCK, AUDIO_BLOCK),
        (LEGACY, [TEXT_BLOCK, AUDIO_BLOCK], [TEXT_BLOCK, AUDIO_BLOCK]),
    ],
)
def test_sampling_result_is_downgraded(proxy_env, era, revision, content, expected):
    proxy_env.add_server("a", revision)
    host = proxy_env.start_host(era)
    host.input_responses[SAMPLE["method"]] = {"role": "assistant", "content": content, "model": "m"}
    (response,) = parse_echo_result(host.call("a__run", do=[{"ask": SAMPLE}]))["answers"]
    assert response.get("content") == expected and ("error" in response) == (expected is None)
