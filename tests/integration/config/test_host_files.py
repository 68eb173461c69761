"""A host's config file is usable unmodified as `--config`."""

import contextlib
from pathlib import Path

import pytest
from integration.config.host_files import EXTERNAL_RESTRICTIONS, HOSTS, parametrize_hosts, write_restricted_host
from integration.remote.fake_mcp_server import FakeMCPServer
from support import RpcError
from support.config_files import get_states, make_server_entry, run_check, start_proxy, write_file
from support.messages import get_process_info

TOOLS = ["run", "drop"]


@parametrize_hosts()
def test_user_file_keeps_settings_variables_and_inheritance(proxy_env, host_spec):
    proxy_env.env.update(WORD="expanded", OTHER="inherited")
    written = host_spec.variable % "WORD" if host_spec.variable else "${WORD}"
    servers = {"s": {**make_server_entry(proxy_env, written, tools=TOOLS, env={"A": written}), **host_spec.filter_keys}}
    servers.update({"off": make_server_entry(proxy_env, **host_spec.disable_keys)} if host_spec.disable_keys else {})
    host = start_proxy(
        proxy_env, host_spec.write(proxy_env, {name: host_spec.make_entry(entry) for name, entry in servers.items()})
    )
    assert host.list_names() == ["s__run"] + ["s__drop"] * (not host_spec.filter_keys)
    process = get_process_info(host)
    assert process["argv"] == [process["env"]["A"]] == ["expanded" if host_spec.variable else "${WORD}"]
    assert ("OTHER" in process["env"]) == host_spec.inherits


@parametrize_hosts(lambda host_spec: host_spec.project.startswith(".") and host_spec.name != "kiro")
def test_project_file_cwd_is_relative_to_project(proxy_env, host_spec):
    project = proxy_env.directory / "project"
    (project / "work").mkdir(parents=True)
    file = write_file(
        project / host_spec.project,
        host_spec.format_config({"s": host_spec.make_entry(make_server_entry(proxy_env, cwd="work"))}),
    )
    assert Path(get_process_info(start_proxy(proxy_env, file))["cwd"]).samefile(project / "work")


@pytest.mark.parametrize("name", ["gemini", "cline", "codex"])
def test_timeout_uses_host_unit(proxy_env, name):
    key, unit = HOSTS[name].timeout
    host = start_proxy(proxy_env, HOSTS[name].write(proxy_env, {"s": make_server_entry(proxy_env, **{key: unit})}))
    with pytest.raises(RpcError, match=r"\b1 s"):
        host.call("s__run", do=[{"hang": True}])


def test_host_detection_prefers_flag_then_path_then_shape(proxy_env):
    proxy_env.env["WORD"] = "expanded"
    servers = {"s": make_server_entry(proxy_env, "$WORD", "${WORD}")}
    gemini, zed = (
        HOSTS["gemini"].write(proxy_env, servers),
        write_file(proxy_env.directory / "copy.json", {"context_servers": servers}),
    )
    assert get_process_info(start_proxy(proxy_env, gemini))["argv"] == ["expanded", "expanded"]
    assert get_process_info(start_proxy(proxy_env, gemini, args=["--from", "kiro"]))["argv"] == ["$WORD", "expanded"]
    assert get_process_info(start_proxy(proxy_env, zed))["argv"] == ["$WORD", "${WORD}"]


def test_nested_entry_formats(proxy_env):
    entry = make_server_entry(proxy_env)
    shapes = {
        "zed": {"context_servers": {"zed": {"command": {"path": entry["command"], "args": entry["args"]}}}},
        "cline": {"mcpServers": {"cline": {"transport": {"type": "stdio", **entry}}}},
        "opencode": {
            "mcp": {"servers": {"opencode": HOSTS["opencode"].make_entry({**entry, "timeout": {"startup": 9000}})}}
        },
    }
    files = [write_file(proxy_env.home / HOSTS[name].path, shape) for name, shape in shapes.items()]
    assert get_states(run_check(proxy_env, *files)) == dict.fromkeys(shapes, "ok")


def test_remote_transport_keys(proxy_env):
    url = "http://127.0.0.1:9/mcp"
    written = {
        "cline": {"a": {"url": url}, "b": {"url": url, "type": "streamableHttp"}},
        "roo": {"c": {"url": url, "type": "streamable-http"}},
        "gemini": {"d": {"httpUrl": url}, "e": {"url": url, "type": "sse"}},
        "windsurf": {"f": {"serverUrl": url}},
        "opencode": {"g": {"type": "remote", "url": url, "oauth": False}},
        "claude-code": {"h": {"type": "ws", "url": "ws://127.0.0.1:9/mcp"}},
    }
    rows = run_check(proxy_env, *(HOSTS[name].write(proxy_env, servers) for name, servers in written.items()))
    assert [row["transport"] for row in rows.values()] == "sse http http http sse http http ws".split()


def test_claude_code_project_scope(proxy_env):
    projects = {
        proxy_env.directory.as_posix(): {
            "mcpServers": {"s": make_server_entry(proxy_env, "local")},
            "disabledMcpServers": ["off"],
        },
        "/another/project": {"mcpServers": {"foreign": make_server_entry(proxy_env)}, "disabledMcpServers": ["on"]},
    }
    servers = {
        "s": make_server_entry(proxy_env, "user"),
        "off": make_server_entry(proxy_env),
        "on": make_server_entry(proxy_env),
    }
    host = start_proxy(proxy_env, HOSTS["claude-code"].write(proxy_env, servers, projects=projects))
    assert host.list_names() == ["s__run", "on__run"]
    assert get_process_info(host)["argv"] == ["local"]


def test_claude_code_permissions_become_tool_policy(proxy_env):
    project = proxy_env.directory / "project"
    write_file(
        proxy_env.home / ".claude/settings.json", {"permissions": {"deny": ["Bash(rm:*)", "mcp__s__drop", "mcp__all"]}}
    )
    local = {"disabledMcpjsonServers": ["off"], "permissions": {"ask": ["mcp__s__run"], "allow": ["mcp__s__drop"]}}
    write_file(project / ".claude/settings.local.json", local)
    servers = {name: make_server_entry(proxy_env, tools=TOOLS) for name in ("s", "all", "off")}
    host = start_proxy(proxy_env, write_file(project / ".mcp.json", {"mcpServers": servers}))
    host.input_responses["elicitation/create"] = {"action": "decline"}
    assert host.list_names() == ["s__run"]
    assert host.call("s__run")["isError"] and len(host.input_requests) == 1


@pytest.mark.parametrize("case", EXTERNAL_RESTRICTIONS.values(), ids=EXTERNAL_RESTRICTIONS)
def test_external_restriction_applies(proxy_env, case):
    assert start_proxy(proxy_env, write_restricted_host(proxy_env, *case)).list_names() == ["b__run"]


def test_host_only_feature_fails_server(proxy_env):
    servers = {
        "boxed": make_server_entry(proxy_env, sandboxEnabled=True),
        "asked": make_server_entry(proxy_env, "${input:key}"),
    }
    servers.update(
        editor=make_server_entry(proxy_env, "${config:a.b}"), open=make_server_entry(proxy_env, sandboxEnabled=False)
    )
    rows = run_check(proxy_env, HOSTS["vscode"].write(proxy_env, servers))
    assert get_states(rows) == {"boxed": "failed", "asked": "failed", "editor": "failed", "open": "ok"}
    assert "sandbox" in rows["boxed"]["error"] and "MCPROXY_INPUT_KEY" in rows["asked"]["error"]


def test_gemini_and_codex_filter_inherited_variables(proxy_env):
    proxy_env.env.update(PLAIN="1", MY_TOKEN="2")
    gemini, codex = HOSTS["gemini"], HOSTS["codex"]
    host = start_proxy(
        proxy_env,
        gemini.write(proxy_env, {"g": make_server_entry(proxy_env)}),
        codex.write(proxy_env, {"c": make_server_entry(proxy_env, env_vars=["MY_TOKEN"])}),
    )
    assert [{"PLAIN", "MY_TOKEN"} & set(get_process_info(host, name)["env"]) for name in "gc"] == [
        {"PLAIN"},
        {"MY_TOKEN"},
    ]


def test_opencode_file_and_unset_variables(proxy_env):
    host_spec = HOSTS["opencode"]
    file = host_spec.write(
        proxy_env, {"s": host_spec.make_entry(make_server_entry(proxy_env, "{file:./key}", "<{env:UNSET}>", "${HOME}"))}
    )
    write_file(file.parent / "key", " made-up \n")
    assert get_process_info(start_proxy(proxy_env, file))["argv"] == ["made-up", "<>", "${HOME}"]


@pytest.mark.parametrize("name", ["mcp-config.json", "mcp_config.json"])
def test_similar_file_name_does_not_enable_inheritance(proxy_env, name):
    proxy_env.env["OTHER_TOKEN"] = "made-up-secret"
    file = write_file(proxy_env.directory / name, {"mcpServers": {"s": make_server_entry(proxy_env)}})
    assert "OTHER_TOKEN" not in get_process_info(start_proxy(proxy_env, file))["env"]


@pytest.mark.parametrize(
    ("name", "empty_filter", "defaults"),
    [("roo", {"disabledTools": []}, {"excludeTools": ["drop"]}), ("copilot", {}, {"includeTools": ["run"]})],
    ids=["roo", "copilot"],
)
def test_empty_host_filter_keeps_default_filter(proxy_env, name, empty_filter, defaults):
    file = HOSTS[name].write(
        proxy_env, {"s": HOSTS[name].make_entry(make_server_entry(proxy_env, tools=TOOLS, **empty_filter))}
    )
    assert start_proxy(
        proxy_env, file, write_file(proxy_env.directory / "policy.json", {"defaults": defaults})
    ).list_names() == ["s__run"]


def test_ask_rule_keeps_default_confirmation(proxy_env):
    write_file(proxy_env.home / ".claude/settings.json", {"permissions": {"ask": ["mcp__s__drop"]}})
    file = HOSTS["claude-code"].write(proxy_env, {"s": make_server_entry(proxy_env, tools=TOOLS)})
    host = start_proxy(
        proxy_env, file, write_file(proxy_env.directory / "policy.json", {"defaults": {"confirm": True}})
    )
    host.input_responses["elicitation/create"] = {"action": "decline"}
    assert host.call("s__run").get("isError")


@pytest.mark.parametrize(
    ("host_name", "key", "value"),
    [
        ("codex", "tool_timeout_sec", "30"),
        ("codex", "startup_timeout_ms", "30000"),
        ("codex", "enabled", "false"),
        ("codex", "env_http_headers", ["X-Org"]),
        ("gemini", "timeout", "30000"),
        ("roo", "disabledTools", {}),
    ],
)
def test_wrong_type_error_names_host_key(proxy_env, host_name, key, value):
    file = HOSTS[host_name].write(proxy_env, {"s": {**make_server_entry(proxy_env), key: value}})
    assert key in run_check(proxy_env, file)["s"].get("error", "")


@pytest.mark.parametrize("path", [".mcp.json", ".github/mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", "copy.json"])
@pytest.mark.parametrize("section", [None, "servers", "mcpServers"])
def test_servers_are_found_by_structure(proxy_env, path, section):
    servers = {"s": make_server_entry(proxy_env)}
    file = write_file(proxy_env.directory / path, {section: servers} if section else servers)
    assert get_states(run_check(proxy_env, file)) == {"s": "ok"}


def test_top_level_servers_ignore_other_keys(proxy_env):
    document = {"$schema": "./schema.json", "inputs": [], "s": make_server_entry(proxy_env)}
    assert get_states(run_check(proxy_env, write_file(proxy_env.directory / ".mcp.json", document))) == {"s": "ok"}


@pytest.mark.parametrize("value", [None, "", " "], ids=["unset", "empty", "blank"])
def test_codex_omits_header_without_value(proxy_env, value):
    proxy_env.env["ORG"] = "made-up"
    if value is not None:
        proxy_env.env["OPTIONAL"] = value
    with contextlib.closing(FakeMCPServer()) as server:
        entry = {"url": server.url, "env_http_headers": {"X-Org": "ORG", "X-Optional": "OPTIONAL"}}
        assert get_states(run_check(proxy_env, HOSTS["codex"].write(proxy_env, {"s": entry}))) == {"s": "ok"}
        headers = server.get_requests("initialize")[0].headers
    assert (headers["X-Org"], headers["X-Optional"]) == ("made-up", None)


def test_gemini_include_tools_accepts_argument_suffix(proxy_env):
    entry = make_server_entry(proxy_env, tools=["run", "run_all", "drop", "list"], includeTools=["run(a, b)", "list()"])
    assert start_proxy(proxy_env, HOSTS["gemini"].write(proxy_env, {"s": entry})).list_names() == ["s__run", "s__list"]


def test_gemini_file_withholds_redacted_variables(proxy_env):
    redacted = {
        "DATABASE_URL": "1",
        "DB_PASSWD": "2",
        "my_creds": "3",
    }
    proxy_env.env.update(redacted, PLAIN="1")
    file = HOSTS["gemini"].write(proxy_env, {"s": make_server_entry(proxy_env)})
    assert {*redacted, "PLAIN"} & set(get_process_info(start_proxy(proxy_env, file))["env"]) == {"PLAIN"}


@pytest.mark.parametrize(
    ("settings", "expected_tools"),
    [
        ({"tools": {"*_rm": False}}, ["run", "form"]),
        ({"tools": {"?_rm": False}}, ["run", "force_rm", "form"]),
        ({"tools": {"*": False}}, []),
        ({"permission": "deny"}, []),
        ({"agent": {"build": {"permission": "deny"}}}, []),
        ({"permission": "allow", "tools": {"*other_*": False}}, ["run", "rm", "force_rm", "form"]),
    ],
    ids=str,
)
def test_opencode_wildcard_rule_excludes_tools(proxy_env, settings, expected_tools):
    host_spec = HOSTS["opencode"]
    entry = host_spec.make_entry(make_server_entry(proxy_env, tools=["run", "rm", "force_rm", "form"]))
    host = start_proxy(proxy_env, host_spec.write(proxy_env, {"s": entry}, **settings))
    assert host.list_names() == [f"s__{tool}" for tool in expected_tools]


@pytest.mark.parametrize("permission", ["ask", {"*": "ask"}, {"*_run": "ask"}], ids=str)
def test_opencode_wildcard_rule_requires_confirmation(proxy_env, permission):
    host_spec = HOSTS["opencode"]
    file = host_spec.write(proxy_env, {"s": host_spec.make_entry(make_server_entry(proxy_env))}, permission=permission)
    call = {"name": "call_tool", "arguments": {"name": "s__run"}}
    assert start_proxy(proxy_env, file, args=["--search"], capabilities={}).request("tools/call", call)["isError"]


def test_gemini_wildcard_rule_applies_only_to_its_server(proxy_env):
    write_file(
        proxy_env.home / ".gemini/policies/p.toml", '[[rule]]\nmcpName = "a"\ntoolName = "*"\ndecision = "deny"\n'
    )
    file = HOSTS["gemini"].write(proxy_env, {name: make_server_entry(proxy_env) for name in "ab"})
    assert start_proxy(proxy_env, file).list_names() == ["b__run"]
