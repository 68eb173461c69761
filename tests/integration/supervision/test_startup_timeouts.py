"""How long a handshake, a list and a call wait for a server. A timeout that must not expire is LONG_TIMEOUT."""

import pytest
from support import LEGACY, MODERN, wait_until
from support.messages import expect_rpc_error
from support.processes import wait_for_exit
from support.supervision import LONG_TIMEOUT, FileBarrier, advance_clock, call_succeeds, list_cache_files, warm_cache

LONG_TIMEOUTS = {"HANDSHAKE_TIMEOUT": LONG_TIMEOUT, "LIST_TIMEOUT": LONG_TIMEOUT}
SHORT_TIMEOUTS = {"HANDSHAKE_TIMEOUT": 0.1, "LIST_TIMEOUT": 0.1}


def test_first_list_waits_longer_than_handshake(proxy_env, host_era):
    barrier = FileBarrier(proxy_env)
    proxy_env.add_server("slow", tools=["echo"], start=[barrier.wait])
    proxy_env.add_server("quick", tools=["echo"])
    host = proxy_env.start_host(host_era, constants={"HANDSHAKE_TIMEOUT": 0.1} if host_era == MODERN else None)
    list_request = host.send_request("tools/list")
    assert call_succeeds(host, "quick")
    assert list_request not in host.responses
    barrier.open()
    assert [tool["name"] for tool in host.wait_for_result(list_request)["tools"]] == ["slow__echo", "quick__echo"]


def test_servers_start_in_parallel(proxy_env):
    barriers = [FileBarrier(proxy_env, f"gate{number}") for number in range(4)]
    for number, own_barrier in enumerate(barriers):
        proxy_env.add_server(
            f"s{number}", tools=["echo"], start=[own_barrier.opener, *(barrier.wait for barrier in barriers)]
        )
    assert len(proxy_env.start_host(constants=LONG_TIMEOUTS).list_names()) == 4


def test_waits_end_when_all_servers_respond_or_fail(proxy_env, host_era):
    proxy_env.add_server("good", tools=["echo"])
    proxy_env.add_server("crashing", start=[{"exit": 1}])
    proxy_env.add_server("missing", entry={"command": "no-such-program"})
    proxy_env.add_server("refusing", on={"tools/list": [{"error": {"code": -32603, "message": "No"}}]})
    assert proxy_env.start_host(host_era, constants=LONG_TIMEOUTS).list_names() == ["good__echo"]


def test_late_server_is_added_with_list_changed(proxy_env):
    barrier = FileBarrier(proxy_env)
    proxy_env.add_server("late", tools=["echo"], start=[barrier.wait])
    host = proxy_env.start_host(constants=SHORT_TIMEOUTS)
    assert host.list_names() == []
    barrier.open()
    host.wait_for_notification("tools/list_changed")
    assert host.list_names() == ["late__echo"]


def test_list_omits_server_that_never_lists(proxy_env):
    proxy_env.add_server("silent", on={"tools/list": [{"silent": True}]})
    proxy_env.add_server("good", tools=["echo"])
    host = proxy_env.start_host(constants=SHORT_TIMEOUTS)
    assert call_succeeds(host, "good")
    assert host.list_names() == ["good__echo"]


def test_list_timeouts_overlap(proxy_env, clock):
    for number in range(6):
        entry = {"startTimeoutSeconds": LONG_TIMEOUT}
        proxy_env.add_server(f"hung{number}", on={"initialize": [{"silent": True}]}, entry=entry)
    host = proxy_env.start_host(constants={"HANDSHAKE_TIMEOUT": 0.1, "LIST_TIMEOUT": 50})
    list_request = host.send_request("tools/list")
    advance_clock(clock, host, 20)
    assert list_request not in host.responses
    clock.advance(31)
    assert host.wait_for_result(list_request)["tools"] == []


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
def test_previously_unresponsive_server_gets_short_timeout(proxy_env, method):
    hung = proxy_env.add_server("hung", on={method: [{"silent": True}]})
    host = proxy_env.start_host(constants={**SHORT_TIMEOUTS, "UNRESPONSIVE_LIST_TIMEOUT": 0.1})
    hung.wait(method)
    assert host.list_names() == []
    host.close()
    assert (
        warm_cache(
            proxy_env, constants={**SHORT_TIMEOUTS, "LIST_TIMEOUT": LONG_TIMEOUT, "UNRESPONSIVE_LIST_TIMEOUT": 0.1}
        )
        == []
    )


def test_unresponsive_state_is_cached_before_list_timeout(proxy_env):
    """Otherwise a host with a 10 s timeout would get no tools at any launch."""
    constants = {**SHORT_TIMEOUTS, "LIST_TIMEOUT": LONG_TIMEOUT, "UNRESPONSIVE_LIST_TIMEOUT": 0.1}
    proxy_env.add_server("hung", on={"initialize": [{"silent": True}]})
    host = proxy_env.start_host(constants=constants)
    host.send_request("tools/list")
    wait_until(lambda: list_cache_files(proxy_env))
    host.close()
    assert warm_cache(proxy_env, constants=constants) == []


def test_start_that_the_host_interrupts_is_not_cached_as_unresponsive(proxy_env, clock):
    """Some hosts stop a first copy of the proxy right after its handshake. The next copy must wait in full."""
    barrier = FileBarrier(proxy_env)
    slow = proxy_env.add_server("slow", on={"initialize": [{"silent": True}]}, eof=[barrier.opener, {"hang": True}])
    constants = {**SHORT_TIMEOUTS, "UNRESPONSIVE_LIST_TIMEOUT": 20, "SHUTDOWN_GRACE_SECONDS": 20}
    host = proxy_env.start_host(constants=constants)
    slow.wait("initialize")
    host.process.stdin.close()
    wait_until(barrier.is_open)
    clock.advance(21)
    host.close()
    assert list_cache_files(proxy_env) == []


def test_cached_lists_are_served_during_start(proxy_env, host_era):
    barrier = FileBarrier(proxy_env)
    proxy_env.add_server(
        "slow", tools=["echo"], prompts=["p"], resources=["a://b"], instructions="Be brief.", start=[barrier.wait]
    )
    barrier.open()
    warm_cache(proxy_env, host_era)
    barrier.close()
    host = proxy_env.start_host(host_era, constants=LONG_TIMEOUTS)
    assert "Be brief." in host.hello["instructions"]
    assert (host.list_names(), host.list_names("prompts")) == (["slow__echo"], ["slow__p"])
    assert [resource["uri"] for resource in host.list("resources")] == ["a://b"]
    call = host.start_call("slow__echo")
    barrier.open()
    assert host.wait_for_result(call)["content"]


def test_call_waits_only_for_own_server(proxy_env):
    proxy_env.add_server("hung", on={"initialize": [{"silent": True}], "server/discover": [{"silent": True}]})
    proxy_env.add_server("good")
    assert call_succeeds(proxy_env.start_host(MODERN, handshake=False, constants=LONG_TIMEOUTS), "good")


def test_call_waits_longer_than_list(proxy_env, clock):
    barrier = FileBarrier(proxy_env)
    proxy_env.add_server("slow", start=[barrier.wait])
    host = proxy_env.start_host(constants={"HANDSHAKE_TIMEOUT": 0.1})
    call = host.start_call("slow__echo")
    list_request = host.send_request("tools/list")
    advance_clock(clock, host, 20)
    assert host.wait_for_result(list_request)["tools"] == []
    assert call not in host.responses
    barrier.open()
    assert host.wait_for_result(call)["content"]


def test_concurrent_requests_start_server_once(proxy_env):
    barrier = FileBarrier(proxy_env)
    slow = proxy_env.add_server("slow", start=[barrier.wait])
    host = proxy_env.start_host(constants=SHORT_TIMEOUTS)
    calls = []
    for _ in range(5):
        calls.append(host.start_call("slow__echo"))
        host.list_names()
    barrier.open()
    assert all(host.wait_for_result(call)["content"] for call in calls)
    assert (len(slow.get_pids()), slow.get_run_count()) == (1, 5)


def test_call_cancelled_during_start_never_runs(proxy_env):
    barrier = FileBarrier(proxy_env)
    slow = proxy_env.add_server("slow", start=[barrier.wait])
    host = proxy_env.start_host(constants=SHORT_TIMEOUTS)
    cancelled = host.start_call("slow__run")
    host.cancel(cancelled)
    host.request("ping")
    barrier.open()
    assert call_succeeds(host, "slow")
    assert slow.get_run_count("run") == 0
    assert cancelled not in host.responses


def test_start_timeout_terminates_server(proxy_env, clock):
    hung = proxy_env.add_server("hung", on={"initialize": [{"silent": True}]}, entry={"startTimeoutSeconds": 200})
    host = proxy_env.start_host(LEGACY, constants=SHORT_TIMEOUTS)
    call = host.start_call("hung__echo")
    hung.wait("initialize")
    advance_clock(clock, host, 150)
    assert call not in host.responses
    clock.advance(51)
    error = expect_rpc_error(host.wait_for_result, call)
    assert error.code == -32603
    assert error.message.startswith('server "hung": ') and "startTimeoutSeconds" in error.message
    wait_for_exit(hung.get_pids())


def test_repeated_roots_requests_do_not_block_first_call(proxy_env):
    poll_roots = {"repeat": [None, {"python": "server.ask({'method': 'roots/list'})"}, {"sleep": 0.1}]}
    server = proxy_env.add_server("s", on={"notifications/initialized": [poll_roots]})
    host = proxy_env.start_host()
    wait_until(lambda: any("result" in message for message in server.get_received()))
    assert call_succeeds(host, "s")
