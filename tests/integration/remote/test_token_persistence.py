"""A stored login survives exits, storage failures and token endpoint errors, and `logout` removes all of it."""

import contextlib
import resource
import subprocess
import threading
import time
from urllib.parse import urlencode

import pytest
from integration.remote.fake_http_server import Request, respond_with
from integration.remote.fake_oauth_server import LoginProcess, log_in
from integration.remote.helpers import call_succeeds, get_call_error, start_listed_host, update_login_file
from support import DEFAULT_TIMEOUT

# Setup code that kills the process after it has written tokens to a temporary file and before it renames that file.
KILL_BEFORE_RENAME_SETUP = """
import os, pathlib, signal
original_replace = os.replace
def kill_before_replace(source, destination):
    if b"made-up-access" in pathlib.Path(source).read_bytes():
        os.kill(os.getpid(), signal.SIGKILL)
    original_replace(source, destination)
os.replace = kill_before_replace
"""


@pytest.fixture
def host(proxy_env, issuer):
    """A logged-in host whose access token has been revoked, so that its next call refreshes the token."""
    log_in(proxy_env, issuer)
    host = start_listed_host(proxy_env)
    issuer.tokens.clear()
    return host


def find_token_files(proxy_env):
    return [path for path in proxy_env.home.rglob("*") if path.is_file() and b"made-up-" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["modern"])  # which sends no DELETE that would delay the exit
@pytest.mark.parametrize("exit_cause", ["stdin_closed", "sigterm"])
def test_exit_waits_for_refresh_in_flight(proxy_env, issuer, host, exit_cause):
    rotated = threading.Event()

    def respond_slowly(request):
        response = issuer.redeem(request)
        rotated.set()
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.process.wait(3)
        request.reply(*response)

    issuer.on("/token", respond_slowly)
    host.start_call("web__echo")
    assert rotated.wait(DEFAULT_TIMEOUT)
    if exit_cause == "sigterm":
        host.process.terminate()
    host.close()
    assert call_succeeds(proxy_env.start_host())


@pytest.mark.slow
def test_hung_refresh_does_not_block_exit(proxy_env, issuer):
    log_in(proxy_env, issuer)
    host = start_listed_host(proxy_env, constants={"EXIT_GUARD_TIMEOUT": 0.5})
    issuer.tokens.clear()
    issuer.on("/token", Request.hang)
    host.start_call("web__echo")
    issuer.wait_for_request("/token", 2)
    assert host.close() == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("max_file_bytes", [0, 200])
def test_refresh_token_is_not_spent_when_disk_is_full(proxy_env, issuer, host, max_file_bytes):
    resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
    assert "logins" in get_call_error(host)
    assert not issuer.get_grants("refresh_token")
    host.close()
    assert call_succeeds(proxy_env.start_host())


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_token_is_kept_in_memory_when_disk_fills_during_refresh(issuer, host):
    def fill_disk_and_respond(request):
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        issuer.serve(request)

    issuer.on("/token", fill_disk_and_respond)
    host.wait_for_response(host.start_call("web__echo"))
    resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert call_succeeds(host)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("next_user", ["same_proxy", "other_proxy"])
def test_unsaved_refresh_token_is_used_for_next_refresh(proxy_env, issuer, host, next_user):
    def fill_disk_and_respond(request):
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        issuer.serve(request)

    issuer.on("/token", fill_disk_and_respond)
    assert "logins" in get_call_error(host)
    assert call_succeeds(host)
    resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    if next_user == "other_proxy":
        assert call_succeeds(host)
        host = proxy_env.start_host()
    issuer.tokens.clear()
    assert call_succeeds(host)


@pytest.mark.parametrize("writer", ["login", "refresh"])
def test_logout_removes_temporary_file_of_killed_writer(proxy_env, issuer, writer):
    if writer == "login":
        proxy_env.setup_code = KILL_BEFORE_RENAME_SETUP
        login = LoginProcess(proxy_env)
        assert login.finish(issuer.approve(login.url)) == -9
    else:
        log_in(proxy_env, issuer)
        issuer.tokens.clear()
        proxy_env.setup_code = KILL_BEFORE_RENAME_SETUP
        assert proxy_env.run("call", "web__echo").returncode == -9
    proxy_env.setup_code = ""
    assert find_token_files(proxy_env)
    assert proxy_env.run("logout", "web").returncode == 0
    assert find_token_files(proxy_env) == []


@pytest.mark.parametrize("edit", ["removed", "disabled", "new_url"])
def test_logout_works_after_entry_is_edited(proxy_env, issuer, edit):
    log_in(proxy_env, issuer)
    if edit == "removed":
        proxy_env.config["mcpServers"] = {"other": {"command": "true"}}
    else:
        issuer.mock.entry.update({"disabled": True} if edit == "disabled" else {"url": issuer.mock.url + "/v2"})
    assert proxy_env.run("logout", "web").returncode == 0
    assert find_token_files(proxy_env) == []


def test_transient_refresh_error_keeps_login(issuer, host):
    cases = [(400, "temporarily_unavailable"), (401, "temporarily_unavailable"), (200, "server_error")]
    cases += [(400, "server_error"), (400, "slow_down"), (400, None), (403, None)]
    for status, error_code in cases:
        issuer.on("/token", respond_with(status, {"error": error_code} if error_code else "<html>"))
        message = get_call_error(host)
        assert (error_code or str(status)) in message and "login web" not in message, message
        assert call_succeeds(host)
        issuer.tokens.clear()


@pytest.mark.parametrize("status", [200, 401, 403, 500])
def test_invalid_grant_with_any_status_requires_login(issuer, host, status):
    issuer.on_every("/token", respond_with(status, {"error": "invalid_grant"}))
    assert "login web" in get_call_error(host) and "login web" in get_call_error(host)
    assert len(issuer.get_grants("refresh_token")) == 1


@pytest.mark.parametrize(
    ("status", "error_code"), [(400, "invalid_request"), (200, "bad_refresh_token"), (401, "invalid_client")]
)
def test_other_refresh_rejection_names_login_command(issuer, host, status, error_code):
    issuer.on_every("/token", respond_with(status, {"error": error_code}))
    assert "login web" in get_call_error(host)


@pytest.mark.parametrize(
    "outage",
    [respond_with(503), respond_with(400, {"error": "temporarily_unavailable"}), Request.drop_connection],
    ids=["503", "temporarily_unavailable", "disconnect"],
)
def test_valid_token_is_used_when_early_refresh_fails(proxy_env, issuer, outage):
    log_in(proxy_env, issuer)
    update_login_file(proxy_env, expires_at=time.time() - 1)  # the refresh time, which precedes the real expiry
    issuer.on_every("/token", outage)
    assert call_succeeds(proxy_env.start_host())
    assert issuer.get_grants("refresh_token")


def test_form_encoded_token_response_is_accepted(proxy_env, issuer):
    def respond_with_form(request):
        request.reply(200, urlencode(issuer.redeem(request)[1]), {"Content-Type": "application/x-www-form-urlencoded"})

    issuer.on_every("/token", respond_with_form)
    log_in(proxy_env, issuer)
    host = start_listed_host(proxy_env)
    for _ in range(2):
        issuer.tokens.clear()
        assert call_succeeds(host)
    issuer.tokens.clear()
    issuer.refresh_tokens.clear()
    assert "login web" in get_call_error(host)
