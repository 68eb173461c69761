"""Responses, progress, cancellations and tasks of a shared process reach only their own host."""

import pytest
from integration.sharing.helpers import get_pid, start_steps
from support import LEGACY, MODERN, RpcError, get_text, wait_until
from support.messages import HANG, expect_rpc_error, make_run_params
from support.supervision import FileBarrier, call_succeeds


def test_hosts_of_any_era_and_capabilities_share_process(proxy_env, connect_host, server_era):
    server = proxy_env.add_server("s", server_era)
    hosts = [connect_host(LEGACY, {}), connect_host(MODERN), connect_host("2025-03-26"), connect_host(MODERN, {})]
    assert [get_pid(host) for host in hosts] == server.get_pids() * len(hosts)


def test_equal_ids_and_progress_tokens_do_not_collide(proxy_env, connect_host, server_era):
    server = proxy_env.add_server("s", server_era)
    barrier = FileBarrier(proxy_env)
    hosts = [connect_host(era) for era in (LEGACY, LEGACY, MODERN, MODERN)]
    for index, host in enumerate(hosts):
        start_steps(host, barrier.wait, {"progress": index}, {"text": str(index)}, id="same", progressToken="same")
    server.wait("tools/call", len(hosts))
    barrier.open()
    for index, host in enumerate(hosts):
        assert get_text(host.wait_for_result("same")) == str(index)
        assert host.get_notifications("progress") == [{"progressToken": "same", "progress": index}]


def test_cancellation_affects_only_own_request(proxy_env, connect_host, host_era):
    server = proxy_env.add_server("s")
    barrier = FileBarrier(proxy_env)
    cancelling, other = connect_host(host_era), connect_host(host_era)
    start_steps(cancelling, HANG, id="same")
    cancelled_id = server.wait("tools/call")["id"]
    start_steps(other, barrier.wait, {"text": "completed"}, id="same")
    server.wait("tools/call", 2)
    cancelling.cancel("same")
    server.wait("notifications/cancelled")
    barrier.open()
    assert get_text(other.wait_for_result("same")) == "completed"
    assert [each["params"]["requestId"] for each in server.get_received("notifications/cancelled")] == [cancelled_id]


def test_crash_fails_each_request_once(proxy_env, connect_host):
    server = proxy_env.add_server("s")
    hosts = [connect_host(LEGACY), connect_host(MODERN)]
    start_steps(hosts[0], HANG, id="call")
    server.wait("tools/call")
    start_steps(hosts[1], {"stderr": "fatal: disk full"}, {"exit": 3}, id="call")
    for host in hosts:
        message = host.wait_for_response("call")["error"]["message"]
        assert message.startswith('server "s": ') and "status 3" in message and "disk full" in message
    assert [get_pid(host) for host in hosts] == server.get_pids()[1:] * 2
    assert server.get_run_count("run") == 2


def test_slow_host_blocks_no_other(proxy_env, connect_host, host_era):
    proxy_env.add_server("s")
    flood_sent = FileBarrier(proxy_env)
    slow, other = connect_host(host_era), connect_host(host_era)
    slow.reading.clear()
    flood = {"repeat": [300, {"progress": {"progress": 1, "message": "x" * 100_000}}]}
    start_steps(slow, flood, flood_sent.opener, progressToken=1)
    wait_until(lambda: call_succeeds(other, "s") and flood_sent.is_open())
    assert call_succeeds(other, "s")
    slow.process.kill()
    slow.stop()
    slow.faults.clear()  # its last line is truncated


def test_task_is_visible_only_to_its_host(proxy_env, connect_host):
    timestamp = "2026-01-01T00:00:00Z"
    task = {"taskId": "1", "status": "working", "createdAt": timestamp, "lastUpdatedAt": timestamp, "ttl": 60000}
    results = {"tasks/get": task, "tasks/cancel": task, "tasks/list": {"tasks": [task]}}
    capabilities = {"tools": {}, "tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}}
    handlers = {method: [{"result": result}] for method, result in results.items()}
    server = proxy_env.add_server("s", capabilities=capabilities, on=handlers)
    owner, other = connect_host(), connect_host()
    task_id = owner.request("tools/call", make_run_params("s", {"result": {"task": task}}, task={}))["task"]["taskId"]

    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        with pytest.raises(RpcError):
            other.request(method, {"taskId": task_id})
        assert server.get_received(method) == []
    assert other.request("tasks/list")["tasks"] == []
    assert [listed["taskId"] for listed in owner.request("tasks/list")["tasks"]] == [task_id]
    assert owner.request("tasks/get", {"taskId": task_id})["status"] == "working"

    other.call("s__run", do=[{"send": {"method": "notifications/tasks/status", "params": task}}])
    assert owner.wait_for_notification("tasks/status")["taskId"] == task_id
    assert other.get_notifications("tasks/status") == []


@pytest.mark.parametrize("reuse", ["answered", "unanswered", "cancelled"])
def test_task_id_reused_after_restart_is_hidden_from_previous_owner(proxy_env, listen, reuse):
    timestamp = "2026-01-01T00:00:00Z"
    task = {"taskId": "1", "status": "working", "createdAt": timestamp, "lastUpdatedAt": timestamp, "ttl": 60000}
    capabilities = {"tools": {}, "tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}
    handlers = {method: [{"result": task}] for method in ("tasks/get", "tasks/cancel")}
    server = proxy_env.add_server("s", capabilities=capabilities, on=handlers)
    listener = listen()
    first, second = listener.connect_host(), listener.connect_host()
    create_params = make_run_params("s", {"result": {"task": task}}, task={})
    task_params = {"taskId": first.request("tools/call", create_params)["task"]["taskId"]}
    expect_rpc_error(first.call, "s__run", do=[{"exit": 3}])
    second.request("tools/call", make_run_params("s", {"result": {"task": {**task, "taskId": "2"}}}, task={}))
    assert first.request("tasks/get", task_params)["status"] == "working"  # the server may have persisted it

    if reuse == "answered":
        second.request("tools/call", create_params)
        assert second.request("tasks/get", task_params)["status"] == "working"
    else:
        id = second.send_request("tools/call", make_run_params("s", HANG, task={}))
        server.wait("tools/call", 4)
        if reuse == "cancelled":
            second.cancel(id)
            server.wait("notifications/cancelled")
    assert "there is no task" in expect_rpc_error(first.request, "tasks/cancel", task_params).message
    assert server.get_received("tasks/cancel") == []


def test_url_elicitation_completion_reaches_only_its_host(proxy_env, connect_host):
    proxy_env.add_server("s")
    owner, other = connect_host(), connect_host()
    elicitation = {"mode": "url", "message": "Sign in", "url": "https://made-up.invalid/", "elicitationId": "1"}
    error = {"code": -32042, "message": "Sign in first", "data": {"elicitations": [elicitation]}}
    completion = {"method": "notifications/elicitation/complete", "params": {"elicitationId": "1"}}
    assert owner.wait_for_response(start_steps(owner, {"error": error}))["error"]["code"] == error["code"]
    other.call("s__run", do=[{"send": completion}])
    assert owner.wait_for_notification("elicitation/complete") == completion["params"]
    assert other.get_notifications("elicitation/complete") == []
