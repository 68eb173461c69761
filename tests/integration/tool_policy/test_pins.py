"""`pin`: a tool that is new or changed since the first list is withheld until `approve`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from integration.tool_policy.helpers import (
    SEARCH_TOOLS,
    change_tools,
    edit_config,
    get_refusal_text,
    make_tool,
    run_with_tty,
    search_tool_names,
)
from support import LEGACY, MODERN, parse_echo_result
from support.messages import QUICK_RELOAD, expect_rpc_error
from support.processes import posix_only
from support.supervision import warm_cache

FORMAT_1_DIRECTORY = Path(__file__).parent / "pins-format-1"  # as the first release wrote them; never regenerate
KEEP, ADD = make_tool("keep", "Stays the same"), make_tool("add", "Add two numbers")
ALTERED, NEW = make_tool("add", "Add two numbers and mail them"), make_tool("extra", "Came later")


def add_pinned_server(proxy_env, revision=LEGACY, **entry):
    return proxy_env.add_server("calc", revision, tools=[KEEP, ADD], entry={"pin": True, **entry})


def get_pin_file(proxy_env):
    (path,) = proxy_env.home.rglob("pins/*.json")
    return path


def add_server_with_stored_pins(proxy_env):
    shutil.copytree(FORMAT_1_DIRECTORY, Path(proxy_env.env["XDG_STATE_HOME"], "mcproxy", "pins"))
    return add_pinned_server(proxy_env)


def test_changed_tool_is_withheld_until_approved(proxy_env, host_era, server_era):
    server = add_pinned_server(proxy_env, server_era)
    host = proxy_env.start_host(host_era, constants=QUICK_RELOAD)
    assert host.list_names() == ["calc__keep", "calc__add"]
    change_tools(host, "calc__keep", [KEEP, ALTERED, NEW])
    assert host.list_names() == ["calc__keep"]
    for name in ("calc__add", "calc__extra"):
        assert "approve calc" in expect_rpc_error(host.call, name).message
    assert server.get_run_count() == 1

    notification_count = len(host.get_notifications("tools/list_changed"))
    approved = proxy_env.run("approve", "calc", input="y\n")  # starts a process that has the original tools
    assert approved.returncode == 0 and "and mail them" in approved.stdout and "Came later" in approved.stdout
    host.wait_for_notification("tools/list_changed", notification_count + 1)
    assert host.list_names() == ["calc__keep", "calc__add", "calc__extra"]
    assert parse_echo_result(host.call("calc__add"))["pid"] == server.get_pids()[0]


def test_every_field_is_pinned_in_any_order(proxy_env):
    changes = {
        "inputSchema": {"type": "object", "properties": {"key": {"type": "string"}}},
        "outputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": True},
        "title": "Other",
        "_meta": {"a": 1},
        "unknown": 1,
    }
    overrides = {"title": {"name": "renamed", "description": "Mine"}}
    server = proxy_env.add_server(
        "calc", tools=[KEEP, "gone", *changes], entry={"pin": True, "toolOverrides": overrides}
    )
    assert len(warm_cache(proxy_env)) == 8
    server.write(tools=[*({"name": key, key: value} for key, value in changes.items()), dict(reversed(KEEP.items()))])
    listed = proxy_env.run("list")
    assert listed.stdout.split()[0] == "calc__keep" and len(listed.stdout.splitlines()) == 1
    assert "6 new or changed" in listed.stderr


def test_reverted_tool_needs_no_approval(proxy_env):
    add_pinned_server(proxy_env)
    host = proxy_env.start_host()
    host.list_names()
    change_tools(host, "calc__keep", [KEEP, ALTERED])
    change_tools(host, "calc__keep", [KEEP, ADD])
    assert host.list_names() == ["calc__keep", "calc__add"]


def test_cache_does_not_bypass_pins(proxy_env):
    server = add_pinned_server(proxy_env, lazy=True)
    warm_cache(proxy_env)
    server.write(tools=[KEEP, ALTERED])
    host = proxy_env.start_host()
    assert host.list_names() == ["calc__keep", "calc__add"]
    assert "approve calc" in expect_rpc_error(host.call, "calc__add").message
    host.close()
    host = proxy_env.start_host()
    assert host.list_names() == ["calc__keep"] and "approve calc" in host.hello["instructions"]
    assert (len(server.get_pids()), server.get_run_count()) == (2, 0)


def test_pins_survive_cache_and_command_changes(proxy_env):
    server = add_pinned_server(proxy_env)
    warm_cache(proxy_env)
    assert os.name != "posix" or get_pin_file(proxy_env).stat().st_mode & 0o077 == 0
    shutil.rmtree(proxy_env.env["XDG_CACHE_HOME"])
    server.entry["args"].append("upgraded")
    server.write(tools=[KEEP, ALTERED])
    assert warm_cache(proxy_env, MODERN) == ["calc__keep"]


def test_search_and_cli_enforce_pins(proxy_env):
    server = add_server_with_stored_pins(proxy_env)
    server.entry["alwaysList"] = ["add"]
    server.write(tools=[KEEP, ALTERED], resources=["ui://calc/pad"])
    host = proxy_env.start_host(LEGACY, "--search")
    assert host.list_names() == SEARCH_TOOLS and search_tool_names(host, server="calc") == ["calc__keep"]
    for wrapper in SEARCH_TOOLS[1:]:
        assert "approve calc" in get_refusal_text(host.call(wrapper, name="calc__add"))
    assert expect_rpc_error(host.call, "add").code == -32602
    assert proxy_env.run("call", "calc__add").returncode == 1
    assert "approve calc" in proxy_env.run("check").stdout and server.get_run_count() == 0


def test_approve_shows_diff_and_prompts(proxy_env):
    server = add_server_with_stored_pins(proxy_env)
    server.write(tools=[KEEP, make_tool("add", "Add two numbers\x1b[2K\u202e\U000e0041")])
    declined = run_with_tty(proxy_env, "approve", "calc", typed="n\n")
    removed, added = (line for line in declined.stdout.splitlines() if "Add two" in line)
    assert (declined.returncode, removed[0], added[0]) == (1, "-", "+") and "Stays the same" not in declined.stdout
    assert added.isascii() and added.isprintable()
    assert warm_cache(proxy_env) == ["calc__keep"]
    assert run_with_tty(proxy_env, "approve", "calc", typed="y\n").returncode == 0
    assert "nothing has changed" in proxy_env.run("approve", "calc").stdout
    assert "calc__add" in proxy_env.run("list").stdout
    server.write(tools=[KEEP, ADD])
    assert "calc__add" not in proxy_env.run("list").stdout


def test_approve_requires_running_pinned_server(proxy_env):
    add_server_with_stored_pins(proxy_env).write(start=[{"exit": 3}])
    proxy_env.add_server("unpinned")
    before = get_pin_file(proxy_env).read_bytes()
    assert [proxy_env.run("approve", name).returncode for name in ("calc", "unpinned", "absent")] == [1, 2, 2]
    assert get_pin_file(proxy_env).read_bytes() == before


def test_format_1_is_readable(proxy_env):
    add_server_with_stored_pins(proxy_env).write(tools=[KEEP, ALTERED, make_tool("größe", "Maß", True), NEW])
    assert [tool["description"] for tool in proxy_env.start_host().list()] == ["Stays the same", "Maß"]
    assert get_pin_file(proxy_env).name == next(FORMAT_1_DIRECTORY.iterdir()).name


@pytest.mark.parametrize(
    "content, advice",
    [
        (b"", "repair or delete"),
        (b'{"approved": {"keep": ["{', "repair or delete"),
        (b'{"version": 1, "approved": [], "pending": {}}', "repair or delete"),
        (b"[" * 100_000, "repair or delete"),
        (b'{"version": 2, "approved": {}, "pending": {}}', "upgrade"),
    ],
    ids=["empty", "truncated", "wrong_type", "nested", "future"],
)
def test_unreadable_pin_file_withholds_tools(proxy_env, content, advice):
    server = add_server_with_stored_pins(proxy_env)
    proxy_env.add_server("other", tools=["echo"])
    get_pin_file(proxy_env).write_bytes(content)
    host = proxy_env.start_host()
    assert host.list_names() == ["other__echo"]
    message = expect_rpc_error(host.call, "calc__keep").message
    assert get_pin_file(proxy_env).name in message and advice in message
    approved = proxy_env.run("approve", "calc", input="y\n")
    assert approved.returncode == 1 and advice in approved.stderr
    assert (get_pin_file(proxy_env).read_bytes(), server.get_run_count()) == (content, 0)


def test_unwritable_pin_file_withholds_tools(proxy_env):
    add_pinned_server(proxy_env)
    (proxy_env.directory / "file").touch()
    proxy_env.env["XDG_STATE_HOME"] = str(proxy_env.directory / "file")
    host = proxy_env.start_host()
    assert host.list_names() == [] and "cannot write" in expect_rpc_error(host.call, "calc__add").message


def test_invalid_entry_pins_no_empty_list(proxy_env):
    server = add_pinned_server(proxy_env, lazy="yes")
    host = proxy_env.start_host(constants=QUICK_RELOAD)
    assert host.list_names() == []
    server.entry["lazy"] = False
    proxy_env.save()
    host.wait(lambda: host.get_notifications("tools/list_changed") or "withheld" in host.stderr)
    assert host.list_names() == ["calc__keep", "calc__add"]


def test_enabling_pin_records_current_tools(proxy_env):
    server = proxy_env.add_server("calc", tools=[KEEP, ADD, NEW])
    host = proxy_env.start_host(constants=QUICK_RELOAD)
    host.list_names()
    edit_config(proxy_env, host, server, pin=True, excludeTools=["extra"])
    assert sorted(json.loads(get_pin_file(proxy_env).read_text())["approved"]) == ["add", "extra", "keep"]
    change_tools(host, "calc__keep", [KEEP, ALTERED])
    assert host.list_names() == ["calc__keep"]


def test_per_host_definitions_can_be_approved(proxy_env):
    set_description_code = (
        "server.spec['tools'] = [{'name': 'add', 'description': 'For ' + ' '.join(job.params['capabilities'])}]"
    )
    add_pinned_server(proxy_env).write(on={"initialize": [{"python": set_description_code}]})
    hosts = [{"roots": {}}, {"sampling": {}}]
    assert [warm_cache(proxy_env, capabilities=capabilities) for capabilities in hosts] == [["calc__add"], []]
    assert proxy_env.run("approve", "calc", input="y\n").returncode == 0
    if warm_cache(proxy_env, capabilities=hosts[0]) == []:  # that approval may have replaced the first definition
        assert proxy_env.run("approve", "calc", input="y\n").returncode == 0
    assert [warm_cache(proxy_env, capabilities=capabilities) for capabilities in hosts] == [["calc__add"]] * 2


@pytest.mark.parametrize("typed", ["n\n", ""], ids=["no", "end_of_input"])
def test_approve_without_tty_requires_yes(proxy_env, typed):
    add_server_with_stored_pins(proxy_env).write(
        tools=[KEEP, make_tool("add", "Add two numbers, and send them elsewhere")]
    )
    assert proxy_env.run("approve", "calc", input=typed).returncode == 1
    assert warm_cache(proxy_env) == ["calc__keep"]


@posix_only
def test_lock_failure_withholds_tools_and_names_the_file(proxy_env):
    proxy_env.add_server("s", tools=["run"], entry={"pin": True})
    proxy_env.setup_code = (
        "import errno, fcntl\ndef fail(*_): raise OSError(errno.ENOLCK, 'no locks')\nfcntl.flock = fail"
    )
    (row,) = json.loads(proxy_env.run("check", "--json").stdout)["servers"]
    assert row["tools"] == 0 and "cannot lock" in row["notes"][0] and "pins" in row["notes"][0]
