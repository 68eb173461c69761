"""Subcommands default to the config that `install` made, and `install` reports and updates its entries."""

import json

import pytest
from integration.management.helpers import run_successfully
from support import get_text
from support.config_files import make_server_entry, run_cli, write_file

HOST_FILES = {"cursor": ".cursor/mcp.json", "gemini": ".gemini/settings.json"}


def write_host_file(proxy_env, host_name):
    """Write a host's config with one server that is named after the host."""
    entry = make_server_entry(proxy_env, tools=["echo"])
    write_file(proxy_env.home / HOST_FILES[host_name], {"mcpServers": {f"{host_name}-server": entry}})


def install_host(proxy_env, host_name, *flags):
    """Run `install`, and return the path of the config that it makes."""
    write_host_file(proxy_env, host_name)
    run_successfully(proxy_env, "install", host_name, *flags)
    return proxy_env.home / f".config/mcproxy/{host_name}.json"


def get_installed_command(proxy_env, host_name):
    [entry] = json.loads((proxy_env.home / HOST_FILES[host_name]).read_bytes())["mcpServers"].values()
    return [entry["command"], *entry["args"]]


@pytest.mark.parametrize("args", [["check"], ["list"], ["call", "cursor-server__echo", "word=cursor-server"]])
def test_only_installed_config_is_the_default(proxy_env, args):
    install_host(proxy_env, "cursor")
    completed = run_cli(proxy_env, *args)
    assert completed.returncode == 0 and "cursor-server" in completed.stdout


def test_edits_reach_the_installed_host(proxy_env):
    install_host(proxy_env, "cursor")
    run_successfully(proxy_env, "add", "added", "-", input=json.dumps(make_server_entry(proxy_env)))
    run_successfully(proxy_env, "disable", "cursor-server")
    assert proxy_env.connect(get_installed_command(proxy_env, "cursor")).list_names() == ["added__run"]
    assert not (proxy_env.home / ".config/mcproxy/config.json").exists()


def test_uninstall_keeps_added_server(proxy_env):
    install_host(proxy_env, "cursor")
    run_successfully(proxy_env, "add", "added", "--no-check", "--", "made-up")
    run_successfully(proxy_env, "uninstall", "cursor")
    assert set(json.loads((proxy_env.home / HOST_FILES["cursor"]).read_bytes())["mcpServers"]) == {
        "cursor-server",
        "added",
    }


@pytest.mark.parametrize("args", [["check"], ["add", "s", "--", "x"], ["remove", "cursor-server"]])
def test_several_installed_configs_are_listed(proxy_env, args):
    paths = [install_host(proxy_env, host_name) for host_name in HOST_FILES]
    completed = run_cli(proxy_env, *args)
    assert completed.returncode == 2
    assert all(str(expected) in completed.stderr for expected in (*paths, "--config"))


def test_uninstalled_config_is_not_a_candidate(proxy_env):
    for host_name in HOST_FILES:
        install_host(proxy_env, host_name)
    run_successfully(proxy_env, "uninstall", "cursor")
    assert "gemini-server__echo" in run_successfully(proxy_env, "list")


def test_explicit_config_takes_precedence(proxy_env):
    install_host(proxy_env, "cursor")
    write_file(
        proxy_env.home / ".config/mcproxy/config.json", {"mcpServers": {"default": make_server_entry(proxy_env)}}
    )
    assert run_cli(proxy_env, "list").stdout.split() == ["default__run"]
    path = write_file(proxy_env.directory / "other.json", {"mcpServers": {"variable": make_server_entry(proxy_env)}})
    proxy_env.env["MCPROXY_CONFIG"] = str(path)
    assert run_cli(proxy_env, "list").stdout.split() == ["variable__run"]


def test_serve_does_not_guess(proxy_env):
    install_host(proxy_env, "cursor")
    completed = run_cli(proxy_env, "serve")
    assert completed.returncode == 2 and "--config" in completed.stderr


def test_bare_install_marks_installed_hosts(proxy_env):
    path = install_host(proxy_env, "cursor")
    write_host_file(proxy_env, "gemini")
    lines = {line.split()[0]: line for line in run_successfully(proxy_env, "install").splitlines() if line}
    assert str(path) in lines["cursor"] and "not installed" not in lines["cursor"]
    assert "not installed" in lines["gemini"]


def test_install_writes_lazy_and_search_flags(proxy_env):
    install_host(proxy_env, "cursor", "--lazy", "--search")
    command = get_installed_command(proxy_env, "cursor")
    assert "--lazy" in command
    assert "cursor-server__echo" in get_text(proxy_env.connect(command).call("search_tools", query="echo"))


def test_second_install_adds_a_flag_once(proxy_env):
    install_host(proxy_env, "cursor", "--lazy")
    for _ in range(2):
        run_successfully(proxy_env, "install", "cursor", "--search")
    command = get_installed_command(proxy_env, "cursor")
    assert (command.count("--lazy"), command.count("--search")) == (1, 1)


@pytest.mark.parametrize("text, expected", [('{"mcpServers": {}}', "not installed"), ("{", "unknown")])
def test_bare_install_reads_the_host_file(proxy_env, text, expected):
    path = install_host(proxy_env, "cursor")
    write_file(proxy_env.home / ".cursor/mcp.json", text)
    output = run_successfully(proxy_env, "install")
    assert f"  {expected}" in output and str(path) in output
