"""mcproxy as a server of mcproxy."""

from pathlib import Path

import pytest
from integration.config.host_files import HOSTS
from support import PROXY, parse_echo_result
from support.config_files import get_states, make_server_entry, run_check, start_proxy, write_file
from support.messages import get_process_info
from support.processes import posix_only


def make_proxy_entry(proxy_env, *args):
    return {"command": proxy_env.python[-1], "args": [str(PROXY), *map(str, args)]}


@posix_only
def test_self_reference_is_skipped(proxy_env):
    proxy_env.add_server("s")
    (proxy_env.directory / "link.json").symlink_to(proxy_env.config_file)
    proxy_env.config["mcpServers"].update(
        entry=make_proxy_entry(proxy_env, "--config", proxy_env.config_file),
        joined=make_proxy_entry(proxy_env, "serve", "--config=${configDir}/config.json"),
        linked=make_proxy_entry(proxy_env, "--config", "link.json"),
        installed={"command": "mcproxy", "env": {"MCPROXY_CONFIG": str(proxy_env.config_file)}},
    )
    assert list(run_check(proxy_env)) == ["s"]


def test_host_file_may_contain_proxy_entry(proxy_env):
    host_spec = HOSTS["cursor"]
    file = host_spec.write(
        proxy_env,
        {"all": make_proxy_entry(proxy_env, "--config", "~/" + host_spec.path), "s": make_server_entry(proxy_env)},
    )
    assert start_proxy(proxy_env, file).list_names() == ["s__run"]


def test_wrapped_self_reference_starts_no_servers(proxy_env):
    server = proxy_env.add_server("s", tools=["run"])
    args = [proxy_env.python[-1], str(PROXY), "--config", str(proxy_env.config_file)]
    wrapper = f"import subprocess; subprocess.call({args!r})"
    proxy_env.config["mcpServers"]["hidden"] = {"command": proxy_env.python[-1], "args": ["-c", wrapper]}
    assert run_check(proxy_env)["hidden"]["tools"] == 0
    assert len(server.get_pids()) == 1


def test_config_cycle_terminates(proxy_env):
    a, b = proxy_env.directory / "a.json", proxy_env.directory / "b.json"
    write_file(a, {"mcpServers": {"x": make_server_entry(proxy_env), "b": make_proxy_entry(proxy_env, "--config", b)}})
    write_file(b, {"mcpServers": {"y": make_server_entry(proxy_env), "a": make_proxy_entry(proxy_env, "--config", a)}})
    assert start_proxy(proxy_env, a).list_names() == ["x__run", "b__y__run"]


def test_different_configs_nest(proxy_env):
    inner = write_file(
        proxy_env.directory / "inner.json", {"mcpServers": {"s": make_server_entry(proxy_env, "${WORD}")}}
    )
    proxy_env.config["mcpServers"]["team"] = {
        **make_proxy_entry(proxy_env, "--config", inner),
        "env": {"WORD": "forwarded"},
    }
    host = start_proxy(proxy_env)
    assert parse_echo_result(host.call("team__s__run", a=1))["arguments"] == {"a": 1}
    assert get_process_info(host, "team__s")["argv"] == ["forwarded"]


@pytest.mark.parametrize("args", [["/x/mcproxy"], ["--root=/x/mcproxy.py"], ["python3", "mcproxy.py"]], ids=str)
def test_server_argument_is_not_taken_for_the_proxy(proxy_env, args):
    entries = {
        "s": make_server_entry(proxy_env, *args),
        "same": make_server_entry(proxy_env, *args, "--config", str(proxy_env.config_file)),
    }
    proxy_env.config["mcpServers"].update(entries)
    assert get_states(run_check(proxy_env)) == {"s": "ok", "same": "ok"}


def test_only_the_program_that_runs_is_taken_for_the_proxy(proxy_env):
    proxies = [
        "mcproxy.exe",
        "python3.15 -I -X utf8 /x/mcproxy.py",
        "py -3 -m mcproxy",
        "uvx -q --from /x/clone mcproxy",
        "uv --directory=/x run --no-project python mcproxy.py",
        "pipx run --spec /x/clone mcproxy",
        "env A=b python3 mcproxy.py",
        "cmd /c mcproxy",
    ]
    servers = [
        "npx -y server-filesystem /x/mcproxy",
        "uvx mcp-server-git --repository /x/mcproxy",
        "uv run --directory /x/mcproxy server.py",
        "uv run --unknown-flag /x/mcproxy server.py",
        "python3 -m server /x/mcproxy",
        "python3 -c pass /x/mcproxy",
    ]
    argvs = {line: line.split() for line in proxies + servers}
    argvs["installed"] = proxy_env.build_command(config=False)
    for name, (program, *args) in argvs.items():
        command = f"/missing/{Path(program).name}"
        proxy_env.config["mcpServers"][name] = {"command": command, "args": [*args, "--config", "config.json"]}
    assert list(run_check(proxy_env)) == servers
