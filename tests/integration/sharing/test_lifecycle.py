"""The background process starts on demand, ends when unused, and is replaced or bypassed when it fails."""

import concurrent.futures
import os
import signal

import pytest
from integration.sharing.helpers import get_pid, run_steps, start_steps
from integration.sharing.proxy_group import get_shared_directory
from support import LEGACY, MODERN, parse_echo_result, wait_until
from support.messages import HANG, expect_rpc_error
from support.processes import get_output, is_alive, kill, wait_for_exit
from support.supervision import LONG_TIMEOUT, RESOURCE_COUNTER_SETUP, call_succeeds, get_resource_counts

PROXY_COUNT = 20
CALL_COUNT = 25
CLEANUP_TIMEOUT = 15  # seconds
IGNORE_SHUTDOWN = {"start": [{"ignore": "SIGTERM"}], "eof": [{"block": LONG_TIMEOUT}]}


def list_process_trees(root_pids):
    """Return `root_pids` and the ids of all their descendants."""
    rows = [tuple(map(int, line.split())) for line in get_output("ps", "-A", "-o", "pid=,ppid=").splitlines()]
    pids = list(root_pids)
    for parent_pid in pids:
        pids += [pid for pid, ppid in rows if ppid == parent_pid and pid not in pids]
    return pids


@pytest.mark.slow
def test_simultaneous_proxies_share_process_and_leave_nothing(proxy_env, proxies):
    def run_calls(index):
        host = hosts[index]
        host.handshake()
        ids = [host.start_call("s__echo", host=index, call=call_index) for call_index in range(CALL_COUNT)]
        return [parse_echo_result(host.wait_for_result(id))["arguments"] for id in ids]

    server = proxy_env.add_server("s")
    hosts = [proxies.start_proxy([LEGACY, MODERN][index % 2]) for index in range(PROXY_COUNT)]
    with concurrent.futures.ThreadPoolExecutor(PROXY_COUNT) as executor:
        for index, arguments in enumerate(executor.map(run_calls, range(PROXY_COUNT))):
            assert arguments == [{"host": index, "call": call_index} for call_index in range(CALL_COUNT)]
    assert (len(server.get_pids()), len(proxies.get_background_pids())) == (1, 1)
    assert server.get_run_count() == PROXY_COUNT * CALL_COUNT

    pids = list_process_trees([*(host.process.pid for host in hosts), *proxies.get_background_pids()])
    assert server.get_pids()[0] in pids
    for host in hosts:
        host.process.kill()
    wait_for_exit(pids, CLEANUP_TIMEOUT)
    assert {path.suffix for path in get_shared_directory(proxy_env).iterdir()} <= {".lock"}


def test_lazy_server_starts_no_background_process_until_used(proxy_env, proxies):
    proxy_env.add_server("s", entry={"lazy": True})
    proxies.connect_host()
    proxies.close()
    host = proxies.connect_host()
    assert len(proxies.get_background_pids()) == 1
    assert call_succeeds(host, "s")
    assert len(proxies.get_background_pids()) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_server_outlives_first_proxys_process_group(proxy_env, proxies, signal_number):
    server = proxy_env.add_server("s")
    first, second = proxies.connect_host(start_new_session=True), proxies.connect_host()
    start_steps(first, HANG)
    call = server.wait("tools/call")
    os.killpg(first.process.pid, signal_number)
    assert server.wait("notifications/cancelled")["params"]["requestId"] == call["id"]
    wait_until(lambda: first.ended)  # the background process holds none of the host's pipes
    assert [get_pid(second)] == server.get_pids()


def test_reopened_window_keeps_process(proxy_env, proxies):
    server = proxy_env.add_server("s")
    first, second = proxies.connect_host(), proxies.start_proxy()
    second.request("ping")  # it has loaded, but has not started its servers
    assert first.close() == 0
    second.handshake()
    assert [get_pid(second)] == server.get_pids()


@pytest.mark.slow
def test_each_server_stops_after_its_last_user(proxy_env, proxies):
    common = proxy_env.add_server("common")
    remaining = proxies.connect_host()
    server = proxy_env.add_server("s", **IGNORE_SHUTDOWN)
    leaving = proxies.connect_host()
    start_steps(leaving, HANG)
    server.wait("tools/call")
    leaving.process.kill()
    wait_for_exit(server.get_pids(), CLEANUP_TIMEOUT)
    assert [get_pid(remaining, "common")] == common.get_pids()

    returning = proxies.connect_host()
    assert call_succeeds(returning, "s")
    for host in (remaining, returning):
        assert host.close() == 0
    wait_for_exit([*common.get_pids(), *server.get_pids(), *proxies.get_background_pids()], CLEANUP_TIMEOUT)
    assert len(proxies.get_background_pids()) == 1


def test_background_process_releases_unused_server(proxy_env, proxies):
    server = proxy_env.add_server("s")
    setup_code = f"{RESOURCE_COUNTER_SETUP}\nimport mcproxy; mcproxy.SharingDaemon._exit_if_unused = lambda self: None"
    options = {"config": False, "constants": {"SHARED_LINGER_SECONDS": 0}, "setup_code": setup_code}
    command = proxy_env.build_command("share", "--max-message-bytes=1000000", **options)
    background = proxy_env.connect(command, handshake=False)
    try:
        wait_until(lambda: list(get_shared_directory(proxy_env).glob("*.json")))
        host = proxies.connect_host(flags=["--max-message-mb", 1])
        assert get_resource_counts(proxy_env)["instances"].get("Proxy", 0) == 1
        host.close()
        wait_until(lambda: get_resource_counts(proxy_env)["instances"].get("Proxy", 0) == 0)
        assert not any(map(is_alive, server.get_pids()))
    finally:
        background.process.terminate()


@pytest.mark.slow
def test_idle_proxy_is_not_a_user(proxy_env, proxies):
    server = proxy_env.add_server("s", entry={"idleSeconds": 0.1})
    host = proxies.connect_host()
    assert call_succeeds(host, "s")
    wait_for_exit([*server.get_pids(), *proxies.get_background_pids()], CLEANUP_TIMEOUT)
    assert call_succeeds(host, "s")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_background_process_is_replaced(proxy_env, proxies, signal_number):
    server = proxy_env.add_server("s")
    hosts = [proxies.connect_host(LEGACY), proxies.connect_host(MODERN)]
    idle = proxies.connect_host()
    for host in hosts:
        start_steps(host, HANG, id="call")
    server.wait("tools/call", len(hosts))
    (background_pid,) = proxies.get_background_pids()
    os.kill(background_pid, signal_number)
    for host in hosts:
        message = expect_rpc_error(host.wait_for_result, "call").message
        assert message.startswith('server "s": ') and "background process" in message and "have run" in message
    wait_for_exit([background_pid, *server.get_pids()])
    assert [get_pid(host) for host in (*hosts, idle)] == server.get_pids()[1:] * 3
    assert len(proxies.get_background_pids()) == 2
    assert server.get_run_count("run") == len(hosts)


@pytest.mark.slow
def test_killed_background_process_leaves_no_server(proxy_env, proxies):
    proxy_env.add_server("s", **IGNORE_SHUTDOWN)
    assert call_succeeds(proxies.connect_host(), "s")
    pids = list_process_trees(proxies.get_background_pids())
    kill(pids[0])
    wait_for_exit(pids, CLEANUP_TIMEOUT)


@pytest.mark.parametrize("cause", ["state_directory", "missing_interpreter", "exit"])
def test_proxy_runs_server_if_background_process_cannot_start(proxy_env, proxies, host_era, cause):
    server = proxy_env.add_server("s")
    setup_code = ""
    if cause == "state_directory":
        get_shared_directory(proxy_env).parent.mkdir(parents=True)
        get_shared_directory(proxy_env).touch()
    else:
        setup_code = f"import sys; sys.executable = {'false' if cause == 'exit' else 'missing-python'!r}"
    host = proxies.connect_host(host_era, setup_code=setup_code)
    assert get_pid(host) in list_process_trees([host.process.pid])
    host.wait(lambda: "cannot share" in host.stderr and "own copy" in host.stderr)
    host.close()
    assert not any(map(is_alive, server.get_pids()))


def test_frozen_background_process_is_bypassed(proxy_env, proxies):
    proxy_env.add_server("s")
    shared_pid = get_pid(proxies.connect_host())
    (background_pid,) = proxies.get_background_pids()
    proxy_env.constants = {"DAEMON_CONNECT_TIMEOUT": 0.2}
    os.kill(background_pid, signal.SIGSTOP)
    try:
        assert get_pid(proxies.connect_host()) != shared_pid
    finally:
        os.kill(background_pid, signal.SIGCONT)


@pytest.mark.parametrize("content", ["", '{"version": 1}'], ids=["empty", "incomplete"])
def test_damaged_endpoint_file_is_replaced(proxy_env, proxies, content):
    proxy_env.add_server("s")
    proxies.connect_host()
    (endpoint_file,) = get_shared_directory(proxy_env).glob("*.json")
    proxies.close()
    endpoint_file.write_text(content)
    assert get_pid(proxies.connect_host()) == get_pid(proxies.connect_host())


def test_exiting_background_process_keeps_successors_files(proxy_env, proxies):
    """Two can coexist if the endpoint file is deleted, or if a proxy is killed while it starts one."""
    proxy_env.add_server("s")
    proxies.connect_host()
    (first_pid,) = proxies.get_background_pids()
    (endpoint_file,) = get_shared_directory(proxy_env).glob("*.json")
    endpoint_file.unlink()
    second = proxies.connect_host()
    os.kill(first_pid, signal.SIGTERM)
    wait_for_exit([first_pid])
    assert get_pid(proxies.connect_host()) == get_pid(second)


def test_start_failure_is_reported_with_stderr(proxy_env, proxies, host_era):
    server = proxy_env.add_server("s", start=[{"stderr": "fatal: no database"}, {"exit": 3}])
    host = proxies.connect_host(host_era)
    message = expect_rpc_error(host.call, "s__echo").message
    assert "status 3" in message and "no database" in message
    assert message.count('server "s"') == message.count("cannot start") == 1
    server.write(start=[])
    wait_until(lambda: "result" in host.wait_for_response(host.start_call("s__echo")))


def test_missing_program_is_reported(proxy_env, proxies):
    proxy_env.config["mcpServers"]["s"] = {"command": "missing-program"}
    completed = proxy_env.run("check")
    assert completed.returncode == 1
    assert '"missing-program" is not on PATH' in completed.stdout


def test_logs_subcommand_shows_shared_stderr(proxy_env, proxies):
    proxy_env.add_server("s")
    run_steps(proxies.connect_host(), {"stderr": "cache is cold"})
    wait_until(lambda: "cache is cold" in proxy_env.run("logs", "s").stdout)


def test_restart_subcommand_replaces_process_once(proxy_env, proxies):
    server = proxy_env.add_server("s")
    hosts = [proxies.connect_host(LEGACY), proxies.connect_host(MODERN)]
    wait_until(lambda: proxy_env.run("status", "--json", config=False).stdout.count('"running"') == len(hosts))
    assert proxy_env.run("restart", "s", config=False).returncode == 0
    assert [get_pid(host) for host in hosts] == server.get_pids()[1:] * 2


def test_restart_is_not_a_failure_in_other_proxies(proxy_env, proxies):
    proxy_env.constants = {"STATUS_INTERVAL": 0.05}
    server = proxy_env.add_server("s", resources=["note://a"])
    first = proxies.connect_host()
    # This proxy never takes its own restart request, so it learns of the restart from the background process.
    proxy_env.constants = {"STATUS_INTERVAL": LONG_TIMEOUT}
    second = proxies.connect_host()
    second.listen(resourceSubscriptions=["note://a"])
    wait_until(lambda: '"running"' in proxy_env.run("status", "--json", config=False).stdout)
    assert proxy_env.run("restart", "s", config=False).returncode == 0
    server.wait("resources/subscribe", 2)
    assert [get_pid(first), get_pid(second)] == server.get_pids()[1:] * 2
    proxies.close()
    log = proxy_env.run("logs", "s").stdout
    assert "failed" not in log and "restarted" not in second.stderr
    (background_pid,) = proxies.get_background_pids()
    for writer in (first.process.pid, second.process.pid, f"share {background_pid}"):
        assert log.count(f"[mcproxy {writer}] running (pid {server.get_pids()[1]})") == 1, log
