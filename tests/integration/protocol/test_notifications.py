"""Progress, logs, list changes and resource updates, in all four pairings of eras."""

import json

import pytest
from support import LEGACY, META, MODERN, wait_until
from support.messages import expect_rpc_error, make_run_params
from support.supervision import FileBarrier

LOGS = [{"log": {"level": level, "logger": "db", "data": {"n": 1}}} for level in ("debug", "warning", "error")]


def test_progress_uses_host_token(proxy_env, host_era, server_era):
    proxy_env.add_server("a", server_era)
    proxy_env.add_server("b", server_era)
    host = proxy_env.start_host(host_era)
    tokens = {"a": 7, "b": "7"}
    updates = {name: [{"progress": n, "total": 2, "message": name} for n in (0.5, 2)] for name in tokens}
    calls = [
        make_run_params(n, *({"progress": u} for u in updates[n]), _meta={"progressToken": tokens[n]}) for n in tokens
    ]
    for id in [host.send_request("tools/call", call) for call in calls]:
        host.wait_for_result(id)
    for name, token in tokens.items():
        received = [params for params in host.get_notifications("progress") if params["progressToken"] == token]
        assert received == [{**update, "progressToken": token} for update in updates[name]]


def test_progress_for_other_server_is_dropped(proxy_env):
    a = proxy_env.add_server("a")
    proxy_env.add_server("b")
    host = proxy_env.start_host()
    host.send_request("tools/call", make_run_params("a", {"hang": True}, _meta={"progressToken": "p"}))
    token = a.wait("tools/call")["params"]["_meta"]["progressToken"]
    forged = {"method": "notifications/progress", "params": {"progressToken": token, "progress": 1}}
    host.call("b__run", do=[{"send": forged}])
    assert host.get_notifications("progress") == []


def test_logs_are_filtered_by_level(proxy_env, host_era, server_era):
    proxy_env.add_server("a", server_era)
    host = proxy_env.start_host(host_era)
    if not host.modern:
        assert host.request("logging/setLevel", {"level": "warning"}) == {}
    host.request("tools/call", make_run_params("a", *LOGS, _meta={META + "logLevel": "warning"} if host.modern else {}))
    assert host.get_notifications("message") == [step["log"] for step in LOGS[1:]]


def test_legacy_log_level_changes_between_equal_calls(proxy_env, server_era):
    proxy_env.add_server("a", server_era)
    host = proxy_env.start_host(LEGACY)
    for level, expected in [("error", 1), ("debug", 3), ("warning", 2)]:
        host.request("logging/setLevel", {"level": level})
        before = len(host.get_notifications("message"))
        host.request("tools/call", make_run_params("a", *LOGS))
        assert len(host.get_notifications("message")) - before == expected, level


def test_modern_log_level_is_per_request(proxy_env, server_era):
    proxy_env.add_server("a", server_era)
    host = proxy_env.start_host(MODERN)
    for level, expected in [(None, 0), ("error", 1), ("debug", 3), (None, 0), ("warning", 2)]:
        before = len(host.get_notifications("message"))
        host.request("tools/call", make_run_params("a", *LOGS, _meta={META + "logLevel": level} if level else {}))
        assert len(host.get_notifications("message")) - before == expected, level


def test_unknown_log_level_is_rejected(proxy_env, host_era):
    server = proxy_env.add_server("a")
    host = proxy_env.start_host(host_era)
    if host.modern:
        error = expect_rpc_error(host.request, "tools/call", make_run_params("a", _meta={META + "logLevel": "loud"}))
    else:
        error = expect_rpc_error(host.request, "logging/setLevel", {"level": "loud"})
    assert (error.code, server.get_run_count()) == (-32602, 0)


def test_list_change_is_notified(proxy_env, host_era, server_era):
    proxy_env.add_server("a", server_era, prompts=["p"], resources=["a://1"])
    host = proxy_env.start_host(host_era)
    host.listen(toolsListChanged=True, promptsListChanged=True, resourcesListChanged=True)
    for kind, items in {"tools": ["run", "new"], "prompts": ["p", "new"], "resources": ["a://1", "a://new"]}.items():
        assert "new" not in str(host.list(kind))
        before = len(host.get_notifications(f"{kind}/list_changed"))
        host.call("a__run", do=[{"set": {kind: items}}, {"changed": kind}])
        host.wait_for_notification(f"{kind}/list_changed", before + 1)
        assert "new" in str(host.list(kind))
    host.call("a__new")
    assert expect_rpc_error(host.call, "a__echo").code == -32602


def test_new_tool_is_callable_during_refresh(proxy_env, server_era):
    server = proxy_env.add_server("a", server_era)
    host = proxy_env.start_host()
    barrier = FileBarrier(proxy_env)
    host.call("a__run", do=[{"set": {"tools": ["new"], "on": {"tools/list": [barrier.wait]}}}, {"changed": "tools"}])
    id = host.start_call("a__new")
    host.request("ping")
    barrier.open()
    host.wait_for_result(id)
    assert server.get_run_count("new") == 1


def test_updates_require_subscription(proxy_env, host_era, server_era):
    proxy_env.add_server("a", server_era, resources=["a://1", "a://2"])
    host = proxy_env.start_host(host_era)
    stream = host.listen(resourceSubscriptions=["a://2"])
    update = [{"updated": "a://1"}, {"updated": "a://2"}]
    host.call("a__run", do=update)
    assert host.wait_for_notification("resources/updated")["uri"] == "a://2"
    if host.modern:
        host.cancel(stream)
    else:
        assert host.request("resources/unsubscribe", {"uri": "a://2"}) == {}
    host.call("a__run", do=update)
    assert len(host.get_notifications("resources/updated")) == 1


def test_second_subscription_adds_no_duplicates(proxy_env, host_era, server_era):
    proxy_env.add_server("a", server_era, resources=["a://1", "a://2"])
    host = proxy_env.start_host(host_era)
    host.listen(resourceSubscriptions=["a://1"])
    host.listen(resourceSubscriptions=["a://2"])
    host.call("a__run", do=[{"updated": "a://1"}, {"updated": "a://2"}])
    assert [params["uri"] for params in host.get_notifications("resources/updated")] == ["a://1", "a://2"]


def test_ended_server_stream_is_reopened(proxy_env):
    server = proxy_env.add_server("a", MODERN, resources=["a://1"])
    host = proxy_env.start_host()
    host.listen(resourceSubscriptions=["a://1"])
    end_streams_code = "for id in list(server.streams): del server.streams[id]; server.send({'id': id, 'result': %r})"
    host.call("a__run", do=[{"python": end_streams_code % {"resultType": "complete"}}])
    wait_until(
        lambda: host.call("a__run", do=[{"updated": "a://1"}]) and host.get_notifications("resources/updated"), 10
    )
    assert len(server.get_pids()) == 1


def test_roots_change_reaches_legacy_servers(proxy_env):
    servers = [proxy_env.add_server("a"), proxy_env.add_server("b"), proxy_env.add_server("modern", MODERN)]
    host = proxy_env.start_host(capabilities={"roots": {"listChanged": True}})
    host.list()
    host.notify("notifications/roots/list_changed")
    for name in ("a", "b", "modern"):
        host.call(f"{name}__echo")
    assert [len(server.get_received("notifications/roots/list_changed")) for server in servers] == [1, 1, 0]


@pytest.mark.parametrize("params", [None, {"level": "loud", "data": 1}, {"level": "error"}, {"level": [], "data": 1}])
def test_malformed_log_is_dropped(proxy_env, params):
    proxy_env.add_server("a")
    host = proxy_env.start_host()
    malformed = {"method": "notifications/message", **({"params": params} if params else {})}
    host.call("a__run", do=[{"send": malformed}, LOGS[2]])
    assert host.get_notifications("message") == [LOGS[2]["log"]]


def test_pipelined_unsubscribe_takes_effect(proxy_env):
    proxy_env.add_server("a", resources=["a://1"])
    host = proxy_env.start_host()
    pair = [host.make_request(f"resources/{verb}", {"uri": "a://1"}, id=verb) for verb in ("subscribe", "unsubscribe")]
    host.send("\n".join(map(json.dumps, pair)), pending_requests={message["id"]: message["method"] for message in pair})
    assert host.wait_for_result("subscribe") == host.wait_for_result("unsubscribe") == {}
    host.call("a__run", do=[{"updated": "a://1"}])
    assert host.get_notifications("resources/updated") == []
