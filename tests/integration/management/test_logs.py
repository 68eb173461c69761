"""`logs` prints a server's recent stderr and lifecycle events, from bounded, private files."""

import re

import pytest
from integration.management.helpers import run_successfully
from support import wait_until
from support.config_files import run_cli
from support.messages import expect_rpc_error
from support.processes import MB, posix_only
from support.supervision import call_succeeds

pytestmark = pytest.mark.usefixtures("quick_status")

SECRET = "made-up-secret-0123456789"


def wait_for_log(proxy_env, name, expected):
    """Wait until the log of server `name` contains `expected`, and return the log."""
    wait_until(lambda: expected in run_cli(proxy_env, "logs", name).stdout)
    return run_successfully(proxy_env, "logs", name)


def list_state_files(proxy_env):
    return [path for path in (proxy_env.home / ".local/state").rglob("*") if path.is_file()]


def test_shows_only_the_named_server(proxy_env):
    for name in "ab":
        proxy_env.add_server(name, start=[{"stderr": f"{name} says 北京"}])
    proxy_env.start_host().list_names()
    wait_for_log(proxy_env, "b", "b says 北京")
    assert "b says" not in wait_for_log(proxy_env, "a", "a says 北京")


def test_lifecycle_events_outlive_proxy(proxy_env):
    server = proxy_env.add_server("s")
    host = proxy_env.start_host()
    expect_rpc_error(host.call, "s__run", do=[{"stderr": "out of memory"}, {"exit": 37}])
    assert call_succeeds(host, "s")
    host.close()
    first_pid, second_pid = server.get_pids()
    log = run_successfully(proxy_env, "logs", "s")
    assert re.search(rf"(?s)\b{first_pid}\b.*out of memory.*status 37.*\b{second_pid}\b", log), log
    assert all(re.search(r"\d\d:\d\d:\d\d", line) for line in log.splitlines())


def test_start_failure_is_logged(proxy_env):
    proxy_env.config["mcpServers"]["s"] = {"command": "made-up-program"}
    host = proxy_env.start_host()
    host.list_names()
    host.close()
    assert "made-up-program" in run_successfully(proxy_env, "logs", "s")


def test_log_survives_killed_proxy(proxy_env):
    proxy_env.add_server("s", start=[{"stderr": "last line"}])
    host = proxy_env.start_host()
    host.list_names()
    wait_for_log(proxy_env, "s", "last line")
    host.process.kill()
    host.process.wait()
    assert "last line" in run_successfully(proxy_env, "logs", "s")


def test_includes_every_proxy(proxy_env):
    proxy_env.add_server("s")
    hosts = [proxy_env.start_host() for _ in range(2)]
    for index, host in enumerate(hosts):
        host.call("s__run", do=[{"stderr": f"from proxy {index}"}])
    for host in hosts:
        host.close()
    log = run_successfully(proxy_env, "logs", "s")
    assert "from proxy 0" in log and "from proxy 1" in log


def test_secrets_are_masked_on_disk(proxy_env):
    proxy_env.add_server("s", entry={"env": {"API_TOKEN": SECRET}}, start=[{"stderr": f"using {SECRET}"}])
    host = proxy_env.start_host()
    host.list_names()
    host.close()
    assert SECRET not in wait_for_log(proxy_env, "s", "using")
    assert not [path for path in list_state_files(proxy_env) if SECRET.encode() in path.read_bytes()]


@posix_only
def test_files_are_private(proxy_env):
    proxy_env.add_server("s", start=[{"stderr": "started"}])
    proxy_env.start_host(umask=0).list_names()
    wait_for_log(proxy_env, "s", "started")
    state_directory = proxy_env.home / ".local/state/mcproxy"
    paths = [state_directory, *(path for path in state_directory.rglob("*") if not path.is_socket())]
    assert list_state_files(proxy_env) and not [path for path in paths if path.stat().st_mode & 0o077]


def test_size_is_bounded_and_latest_lines_are_kept(proxy_env):
    proxy_env.add_server("s")
    for run_index in range(3):
        host = proxy_env.start_host()
        host.call("s__run", do=[{"repeat": [3000, {"stderr": "x" * 1000}]}, {"stderr": f"end of run {run_index}"}])
        host.close()
        assert f"end of run {run_index}" in run_successfully(proxy_env, "logs", "s")
    assert sum(path.stat().st_size for path in list_state_files(proxy_env)) < 2 * MB


def test_names_with_path_characters_have_separate_logs(proxy_env):
    names = ["io.example/mail", "io.example_mail", "../mail"]
    for index, name in enumerate(names):
        proxy_env.add_server(name, start=[{"stderr": f"server number {index}"}])
    host = proxy_env.start_host()
    host.list_names()
    host.close()
    for index, name in enumerate(names):
        assert re.findall(r"server number (\d)", run_successfully(proxy_env, "logs", name)) == [str(index)]


@pytest.mark.parametrize("name", ["host", "mcproxy"])
def test_server_named_like_a_log_label_has_its_own_log(proxy_env, name):
    proxy_env.add_server(name, start=[{"stderr": "started"}, {"raw": "banner"}])
    host = proxy_env.start_host()
    host.reply("unknown", result={})
    host.list_names()
    host.close()
    log = run_successfully(proxy_env, "logs", name)
    assert "started" in log and "banner" in log
    assert "no open request" in host.stderr and "no open request" not in log


def test_unknown_server_gets_suggestion(proxy_env):
    proxy_env.add_server("weather", start=[{"stderr": "started"}])
    proxy_env.start_host().list_names()
    wait_for_log(proxy_env, "weather", "started")
    completed = run_cli(proxy_env, "logs", "wether")
    assert completed.returncode != 0 and "wether" in completed.stderr and "weather" in completed.stderr


def test_missing_log_names_the_writer(proxy_env):
    proxy_env.add_server("s", start=[{"stderr": "started"}])
    proxy_env.run("check")
    completed = run_cli(proxy_env, "logs", "s")
    assert completed.returncode == 1 and "only a serving proxy writes logs" in completed.stderr
