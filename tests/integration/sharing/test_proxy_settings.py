"""Names, tool policy, pins, the call log and timeouts stay with each proxy that shares a server."""

import json

import pytest
from integration.sharing.helpers import ELICIT, get_pid, run_steps, start_steps
from support import get_text, parse_echo_result
from support.messages import HANG, expect_rpc_error, make_form_request
from support.supervision import FileBarrier, call_succeeds


def rename_server(proxy_env, new_name):
    proxy_env.config["mcpServers"][new_name] = proxy_env.config["mcpServers"].pop("s")


def test_names_are_per_proxy(proxy_env, proxies):
    server = proxy_env.add_server("s", prompts=["greet"], resources=["note://a"], instructions="Use with care")
    first = proxies.connect_host()
    rename_server(proxy_env, "other")
    server.entry["toolOverrides"] = {"run": {"name": "execute"}}
    second = proxies.connect_host()
    assert first.list_names() == ["s__echo", "s__run"]
    assert [name.removeprefix("other__") for name in second.list_names()] == ["echo", "execute"]
    assert "Use with care" in second.hello["instructions"]
    results = [
        second.call("other__echo"),
        second.request("prompts/get", {"name": "other__greet"}),
        second.read("note://a"),
    ]
    assert {parse_echo_result(result)["pid"] for result in results} == {get_pid(first)}


def test_error_names_server_as_own_config_does(proxy_env, proxies):
    proxy_env.add_server("s")
    proxies.connect_host()
    rename_server(proxy_env, "other")
    message = expect_rpc_error(proxies.connect_host().call, "other__run", do=[{"exit": 3}]).message
    assert message.startswith('server "other": ') and 'server "s"' not in message


def test_servers_own_error_is_not_renamed(proxy_env, proxies):
    proxy_env.add_server("s")
    proxies.connect_host()
    rename_server(proxy_env, "other")
    error = {"code": -32000, "message": 'server "s": unreachable'}
    assert (
        expect_rpc_error(proxies.connect_host().call, "other__run", do=[{"error": error}]).message == error["message"]
    )


def test_elicitation_has_one_server_label(proxy_env, proxies):
    proxy_env.add_server("s")
    proxy_env.add_server("other")
    host = proxies.connect_host()
    run_steps(host, {"ask": make_form_request("Name?")})
    assert host.input_requests[0]["params"]["message"] == "[s] Name?"


@pytest.mark.parametrize("restricted_first", [True, False])
def test_tool_policy_is_per_proxy(proxy_env, proxies, restricted_first):
    server = proxy_env.add_server("s")
    hosts = {}
    for is_restricted in (restricted_first, not restricted_first):
        server.entry.update(excludeTools=["run"] if is_restricted else [], confirm=is_restricted)
        hosts[is_restricted] = proxies.connect_host(input_responses={"elicitation/create": {"action": "decline"}})
    assert hosts[True].list_names() == ["s__echo"]
    assert "unknown tool" in expect_rpc_error(hosts[True].call, "s__run").message
    assert hosts[True].call("s__echo")["isError"]
    assert server.get_run_count() == 0
    assert run_steps(hosts[False]) == []
    assert len(server.get_pids()) == 1


@pytest.mark.parametrize("cause", ["notification", "crash", "split"])
def test_pins_are_per_proxy(proxy_env, proxies, cause):
    """The pinned proxy must see the changed tool, whether the process announces it or is replaced."""
    server = proxy_env.add_server("s")
    unpinned = proxies.connect_host()
    server.entry["pin"] = True
    pinned = proxies.connect_host()
    assert call_succeeds(pinned, "s")
    tools = ["run", {"name": "echo", "description": "Changed"}]
    server.write(tools=tools)
    steps = {
        "notification": [{"set": {"tools": tools}}, {"changed": "tools"}],
        "crash": [{"exit": 1}],
        "split": [ELICIT],
    }
    unpinned.wait_for_response(start_steps(unpinned, *steps[cause]))
    assert call_succeeds(unpinned, "s")
    if cause == "notification":
        pinned.wait_for_notification("tools/list_changed")
    assert "approve" in expect_rpc_error(pinned.call, "s__echo").message


def test_call_log_is_per_proxy(proxy_env, proxies):
    proxy_env.add_server("s")
    log_files = {tool: proxy_env.directory / f"{tool}.jsonl" for tool in ("echo", "run")}
    hosts = {tool: proxies.connect_host(flags=["--log", path]) for tool, path in log_files.items()}
    for tool, host in hosts.items():
        host.call(f"s__{tool}")
    for tool, host in hosts.items():
        host.close()
        (line,) = log_files[tool].read_text().splitlines()
        assert json.loads(line)["name"].endswith(tool)


def test_timeouts_are_per_proxy(proxy_env, proxies):
    server = proxy_env.add_server("s", entry={"callTimeoutSeconds": 0.2, "idleSeconds": 0.1})
    barrier = FileBarrier(proxy_env)
    with_timeouts = proxies.connect_host()
    del server.entry["callTimeoutSeconds"], server.entry["idleSeconds"]
    other = proxies.connect_host()
    other_id = start_steps(other, barrier.wait, {"text": "completed"})
    server.wait("tools/call")
    assert "callTimeoutSeconds" in expect_rpc_error(run_steps, with_timeouts, HANG).message
    barrier.open()
    assert get_text(other.wait_for_result(other_id)) == "completed"
