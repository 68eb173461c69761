"""An unexpected exception while a tool list is published makes that server's tools unavailable and wakes waiters."""

import subprocess

import pytest
from integration.tool_policy.helpers import change_tools, make_tool
from support import DEFAULT_TIMEOUT, wait_until
from support.messages import QUICK_RELOAD, expect_rpc_error
from support.supervision import LONG_TIMEOUT, FileBarrier, call_succeeds, warm_cache

# While the file "fault" exists, opening a pin file raises an exception that mcproxy has no specific handler for.
FAULT_INJECTION_SETUP = """
import os, sys

def raise_on_pin_file(event, arguments):
    if event == "open" and os.sep + "pins" + os.sep in str(arguments[0]) and os.path.exists("fault"):
        raise ZeroDivisionError("injected fault")

sys.addaudithook(raise_on_pin_file)
"""


@pytest.fixture
def server(proxy_env):
    """A pinned server, beside an unpinned one. Lists wait for longer than the test does, unless they are woken."""
    proxy_env.constants = {"LIST_TIMEOUT": LONG_TIMEOUT, **QUICK_RELOAD}
    proxy_env.setup_code = FAULT_INJECTION_SETUP
    proxy_env.add_server("other", tools=["echo"])
    return proxy_env.add_server("calc", tools=["run", "add"], entry={"pin": True})


def enable_fault(proxy_env):
    (proxy_env.directory / "fault").touch()


def assert_tools_unavailable(proxy_env, host, server):
    """Assert that only the pinned server is affected and that the exception is logged, and stop `host`."""
    run_count = server.get_run_count()
    assert host.list_names() == ["other__echo"]
    for name in ("calc__run", "calc__add"):
        assert "calc" in expect_rpc_error(host.call, name).message.replace(name, "")
    assert server.get_run_count() == run_count
    assert call_succeeds(host, "other")
    stop_after_fault(proxy_env, host)


def stop_after_fault(proxy_env, host):
    """Stop `host` here, because the fixture fails a test whose proxy logs an internal error."""
    host.wait(lambda: "injected fault" in host.stderr)
    proxy_env.hosts.remove(host)
    host.stop()
    assert [fault for fault in host.faults if "injected fault" not in fault] == []


def test_failure_on_first_list_wakes_waiters(proxy_env, server, host_era):
    barrier = FileBarrier(proxy_env)
    server.write(start=[barrier.wait])
    enable_fault(proxy_env)
    host = proxy_env.start_host(host_era, constants={"HANDSHAKE_TIMEOUT": 0})
    call_id = host.start_call("calc__add")
    list_id = host.send_request("tools/list")
    assert call_succeeds(host, "other")
    barrier.open()
    assert "error" in host.wait_for_response(call_id)
    assert [tool["name"] for tool in host.wait_for_result(list_id)["tools"]] == ["other__echo"]
    assert server.get_run_count() == 0
    assert_tools_unavailable(proxy_env, host, server)


def test_failure_on_list_change_removes_published_tools(proxy_env, server, host_era):
    host = proxy_env.start_host(host_era)
    assert host.list_names() == ["other__echo", "calc__run", "calc__add"]
    enable_fault(proxy_env)
    change_tools(host, "calc__run", ["run", make_tool("add", "Changed")])
    assert_tools_unavailable(proxy_env, host, server)


def test_failure_on_cached_list_is_isolated(proxy_env, server):
    server.entry["lazy"] = True
    assert "calc__add" in warm_cache(proxy_env)
    enable_fault(proxy_env)
    assert_tools_unavailable(proxy_env, proxy_env.start_host(), server)


def test_failure_on_reload_is_isolated(proxy_env, server):
    host = proxy_env.start_host()
    assert "calc__add" in host.list_names()
    enable_fault(proxy_env)
    server.entry["excludeTools"] = ["add"]
    proxy_env.save()
    host.wait_for_notification("tools/list_changed")
    wait_until(lambda: "calc__add" not in host.list_names())  # that notification may be from before the reload
    assert_tools_unavailable(proxy_env, host, server)


def test_tools_return_after_successful_publish(proxy_env, server):
    enable_fault(proxy_env)
    host = proxy_env.start_host()
    assert host.list_names() == ["other__echo"]
    (proxy_env.directory / "fault").unlink()
    server.entry["excludeTools"] = ["run"]
    proxy_env.save()
    host.wait_for_notification("tools/list_changed")
    assert host.list_names() == ["other__echo", "calc__add"]
    stop_after_fault(proxy_env, host)


@pytest.mark.parametrize("args", [["check"], ["list"], ["call", "calc__add"], ["approve", "calc"]], ids=" ".join)
def test_subcommand_reports_failure_and_exits(proxy_env, server, args):
    enable_fault(proxy_env)
    process = subprocess.run(
        proxy_env.build_command(*args),
        input="",
        capture_output=True,
        encoding="utf-8",
        env=proxy_env.env,
        cwd=proxy_env.directory,
        timeout=DEFAULT_TIMEOUT,
    )
    assert "ZeroDivisionError" in process.stdout + process.stderr
    assert server.get_run_count() == 0
    if args[0] in ("call", "approve"):
        assert process.returncode == 1
