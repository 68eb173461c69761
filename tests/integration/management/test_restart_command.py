"""`restart` replaces a server's process in every running proxy, and reports the result."""

import pytest
from integration.management.helpers import (
    freeze_process,
    list_server_statuses,
    wait_for_proxies,
    wait_for_status,
)
from support import LEGACY, parse_echo_result, wait_until
from support.config_files import run_cli
from support.messages import HANG, expect_rpc_error
from support.processes import is_alive, posix_only, wait_for_exit
from support.supervision import SHORT_EXIT_TIMEOUT, call_succeeds, warm_cache

pytestmark = pytest.mark.usefixtures("quick_status")


def get_serving_pid(host, server="s"):
    return parse_echo_result(host.call(f"{server}__echo"))["pid"]


def run_restart(proxy_env, name="s"):
    """Run `restart` once every proxy is visible to it, and return its `CompletedProcess`."""
    wait_for_proxies(proxy_env, *(host for host in proxy_env.hosts if not host.ended))
    return run_cli(proxy_env, "restart", name)


def restart_successfully(proxy_env):
    completed = run_restart(proxy_env)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


def test_restarts_in_every_proxy_that_has_the_server(proxy_env, host_era):
    server, other = proxy_env.add_server("s"), proxy_env.add_server("other")
    hosts = [proxy_env.start_host(host_era) for _ in range(2)]
    unrelated_host = proxy_env.start_host(host_era, "--only", "other")
    old_pids = [get_serving_pid(host) for host in hosts]
    assert all(call_succeeds(host, "other") for host in proxy_env.hosts)
    output = restart_successfully(proxy_env)
    assert len(server.get_pids()) == 4 and not any(map(is_alive, old_pids))
    assert [get_serving_pid(host) in server.get_pids()[2:] for host in hosts] == [True, True]
    assert [str(host.process.pid) in output for host in (*hosts, unrelated_host)] == [True, True, False]
    assert len(other.get_pids()) == 3


def test_waits_until_server_is_ready(proxy_env):
    server = proxy_env.add_server("s")
    host = proxy_env.start_host()
    assert call_succeeds(host, "s")
    server.write(start=[{"sleep": 0.5}], tools=["echo", "added"])
    restart_successfully(proxy_env)
    [status] = list_server_statuses(proxy_env, "s")
    assert (status["state"], status["pid"], status["restarts"]) == ("running", server.get_pids()[1], 1)
    host.wait_for_notification("tools/list_changed")
    assert host.list_names() == ["s__echo", "s__added"]


def test_open_calls_fail_once_and_are_not_resent(proxy_env, host_era, server_era):
    server = proxy_env.add_server("s", server_era)
    host = proxy_env.start_host(host_era, constants=SHORT_EXIT_TIMEOUT)
    ids = [host.start_call("s__run", do=[HANG]) for _ in range(2)]
    server.wait("tools/call", 2)
    restart_successfully(proxy_env)
    assert all("restart" in expect_rpc_error(host.wait_for_result, id).message for id in ids)
    assert call_succeeds(host, "s")
    assert server.get_run_count("run") == 2


@posix_only
def test_recovers_frozen_server(proxy_env):
    server = proxy_env.add_server("s")
    host = proxy_env.start_host(constants=SHORT_EXIT_TIMEOUT)
    frozen_pid = get_serving_pid(host)
    freeze_process(frozen_pid)
    id = host.start_call("s__run")
    host.request("ping")
    restart_successfully(proxy_env)
    assert "error" in host.wait_for_response(id)
    assert get_serving_pid(host) != frozen_pid and not is_alive(frozen_pid)
    assert server.get_run_count("run") == 0


@posix_only
@pytest.mark.slow
def test_recovers_frozen_shared_server(proxy_env):
    server = proxy_env.add_server("s", entry={"shared": True})
    hosts = [proxy_env.start_host(LEGACY) for _ in range(2)]
    [frozen_pid] = {get_serving_pid(host) for host in hosts}
    freeze_process(frozen_pid)
    ids = [host.start_call("s__run") for host in hosts]
    wait_until(lambda: [status["pid"] for status in list_server_statuses(proxy_env, "s")] == [frozen_pid] * 2)
    restart_successfully(proxy_env)
    assert all("error" in host.wait_for_response(id) for host, id in zip(hosts, ids, strict=True))
    assert {get_serving_pid(host) for host in hosts} == {server.get_pids()[1]}
    assert len(server.get_pids()) == 2 and not is_alive(frozen_pid)
    for host in hosts:
        host.close()


def test_reports_failure_to_start(proxy_env):
    server = proxy_env.add_server("s")
    assert call_succeeds(proxy_env.start_host(), "s")
    server.write(start=[{"stderr": "database is locked"}, {"exit": 3}])
    completed = run_restart(proxy_env)
    assert completed.returncode == 1 and "database is locked" in completed.stdout + completed.stderr


def test_skips_backoff_of_failed_server(proxy_env):
    server = proxy_env.add_server("s", start=[{"exit": 3}])
    host = proxy_env.start_host()
    assert host.list_names() == []
    server.write(start=[])
    restart_successfully(proxy_env)
    assert call_succeeds(host, "s")


def test_interrupts_start_that_hangs(proxy_env):
    server = proxy_env.add_server("s", on={"initialize": [HANG]})
    host = proxy_env.start_host(constants=SHORT_EXIT_TIMEOUT, handshake=False)
    host.send_request("initialize", {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {}})
    server.wait("initialize")
    server.write(on={})
    restart_successfully(proxy_env)
    wait_for_exit(server.get_pids()[:1])
    assert wait_for_status(proxy_env, "s")["pid"] == server.get_pids()[1]


def test_lazy_server_that_is_stopped(proxy_env):
    proxy_env.add_server("s", entry={"lazy": True})
    warm_cache(proxy_env)
    host = proxy_env.start_host()
    host.list_names()
    restart_successfully(proxy_env)
    assert call_succeeds(host, "s")


def test_disabled_server_stays_stopped(proxy_env):
    server = proxy_env.add_server("s", entry={"disabled": True})
    proxy_env.start_host().list_names()
    completed = run_restart(proxy_env)
    assert completed.returncode != 0 and "disabled" in completed.stdout + completed.stderr
    assert "enable s --config" in completed.stderr and "no running proxy" not in completed.stderr
    assert server.get_pids() == []


def test_unknown_server_gets_suggestion(proxy_env):
    proxy_env.add_server("weather")
    proxy_env.start_host().list_names()
    completed = run_restart(proxy_env, "wether")
    assert completed.returncode != 0 and "wether" in completed.stderr and "weather" in completed.stderr


def test_no_running_proxy_is_an_error(proxy_env):
    completed = run_restart(proxy_env)
    assert completed.returncode != 0 and "running" in completed.stderr
