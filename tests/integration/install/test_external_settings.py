"""Restrictions outside the installed file: UI state, other scopes and managed settings."""

import contextlib
import json
import sqlite3

import pytest
from integration.config.host_files import HOSTS
from integration.install.helpers import STUB_ENTRY, install, load_proxy_config, make_entries, snapshot_files
from support.config_files import run_cli, write_file

CODE, CURSOR = ".config/Code/User", ".config/Cursor/User"
GLOBAL, WORKSPACE = "globalStorage/state.vscdb", "workspaceStorage/0a1b/state.vscdb"
CURSOR_STATE = "src.vs.platform.reactivestorage.browser.reactiveStorageServiceImpl.persistentStorage.applicationUser"
A, B = "mcp.config.usrlocal.a", "mcp.config.usrlocal.b"
SELECTED_TOOLS = {"version": 2, "toolSetEntries": [[A, False], [B, True]], "toolEntries": [["mcp_made_up_drop", False]]}
STATE_RESTRICTIONS = {  # (host, file, key, value); each restricts server "a"
    "vscode server": ("vscode", f"{CODE}/{GLOBAL}", "mcp.enablement", [[A, False], [B, True]]),
    "vscode server in a workspace": ("vscode", f"{CODE}/{WORKSPACE}", "mcp.enablement", [[A, False]]),
    "vscode tool": ("vscode", f"{CODE}/{GLOBAL}", "chat/selectedTools", SELECTED_TOOLS),
    "cursor server": ("cursor", f"{CURSOR}/{GLOBAL}", "cursor/disabledGlobalMcpServers", ["user-a"]),
    "cursor server in a workspace": ("cursor", f"{CURSOR}/{WORKSPACE}", "cursor/disabledMcpServers", ["user-a"]),
    "cursor tool": ("cursor", f"{CURSOR}/{GLOBAL}", CURSOR_STATE, {"mcpDisabledTools": ["user-a|drop"], "x": "b"}),
    "claude-desktop tool": (
        "claude-desktop",
        ".config/Claude/mcp-user-tool-toggles.json",
        "owners",
        {"made-up": ["local:a:drop"]},
    ),
    "lmstudio tool": ("lmstudio", ".lmstudio/conversations/1.conversation.json", "disabledPluginTools", ["mcp/a:drop"]),
    "claude-code hook": (
        "claude-code",
        ".claude/settings.json",
        "hooks",
        {"PreToolUse": [{"matcher": "Bash|mcp__a__.*", "hooks": [{"type": "command", "command": "made-up"}]}]},
    ),
}


def write_state(path, key, value):
    if path.suffix == ".json":
        return write_file(path, {key: value})
    with contextlib.closing(sqlite3.connect(write_file(path, b""))) as database, database:
        database.execute("CREATE TABLE ItemTable (key TEXT UNIQUE ON CONFLICT REPLACE, value BLOB)")
        database.executemany("INSERT INTO ItemTable VALUES (?, ?)", [(key, json.dumps(value)), ("theme", "no JSON")])
    return path


@pytest.mark.parametrize(("name", "path", "key", "value"), STATE_RESTRICTIONS.values(), ids=STATE_RESTRICTIONS)
def test_server_restricted_in_host_state_stays(proxy_env, name, path, key, value):
    host_spec, state = HOSTS[name], write_state(proxy_env.home / path, key, value)
    host_spec.write(proxy_env, make_entries(host_spec, "ab"))
    before = state.read_bytes()
    assert "a: stays in the host" in install(proxy_env, host_spec)
    assert list(load_proxy_config(proxy_env, host_spec)) == ["b"] and state.read_bytes() == before


def test_unreadable_host_state_blocks_install(proxy_env):
    host_spec = HOSTS["vscode"]
    host_spec.write(proxy_env, make_entries(host_spec, "a"))
    write_file(proxy_env.home / CODE / GLOBAL, "not a database " * 10)
    before = snapshot_files(proxy_env)
    assert "state.vscdb" in install(proxy_env, host_spec) and snapshot_files(proxy_env) == before


PROXY_RESTRICTIONS = {
    "cursor": (f"{CURSOR}/{GLOBAL}", CURSOR_STATE, {"mcpDisabledTools": ["user-mcproxy|a__drop"]}),
    "claude-code": (".claude/settings.json", "permissions", {"deny": ["mcp__mcproxy__a__drop"]}),
    "copilot": (".copilot/settings.json", "disabledMcpServers", ["mcproxy"]),
}


@pytest.mark.parametrize("name", PROXY_RESTRICTIONS)
def test_uninstall_rejects_restricted_proxy_entry(proxy_env, name):
    host_spec, (path, key, value) = HOSTS[name], PROXY_RESTRICTIONS[name]
    host_spec.write(proxy_env, make_entries(host_spec, "a"))
    install(proxy_env, host_spec)
    write_state(proxy_env.home / path, key, value)
    before = snapshot_files(proxy_env)
    assert run_cli(proxy_env, "uninstall", name).returncode == 2 and snapshot_files(proxy_env) == before


MANAGED = {
    "claude-code rule": ("claude-code", {"permissions": {"deny": ["mcp__a__drop"]}}),
    "claude-code server": ("claude-code", {"deniedMcpServers": [{"serverName": "a"}]}),
    "gemini": ("gemini", {"mcp": {"excluded": ["a"]}}),
}


@pytest.mark.parametrize(("name", "settings"), MANAGED.values(), ids=MANAGED)
def test_managed_settings_path_variables(proxy_env, name, settings):
    host_spec, file = HOSTS[name], write_file(proxy_env.directory / "system/ClaudeCode/managed-settings.json", settings)
    proxy_env.env.update(PROGRAMFILES=str(proxy_env.directory / "system"), GEMINI_CLI_SYSTEM_SETTINGS_PATH=str(file))
    host_spec.write(proxy_env, make_entries(host_spec, "ab"))
    install(proxy_env, host_spec)
    assert list(load_proxy_config(proxy_env, host_spec)) == ["b"]


@pytest.mark.parametrize(
    ("case", "path"),
    [
        ("claude-code rule", "etc/claude-code/managed-settings.json"),
        ("claude-code server", "Library/Application Support/ClaudeCode/managed-settings.d/10-servers.json"),
        ("gemini", "etc/gemini-cli/settings.json"),
    ],
)
def test_managed_settings_system_directories(proxy_env, case, path):
    name, settings = MANAGED[case]
    write_file(proxy_env.home / "root" / path, settings)
    HOSTS[name].write(proxy_env, make_entries(HOSTS[name], "ab"))
    install(proxy_env, HOSTS[name])
    assert list(load_proxy_config(proxy_env, HOSTS[name])) == ["b"]


@pytest.mark.parametrize("name", ["claude-code", "codex", "cursor"])
def test_server_overridden_by_project_stays(proxy_env, name):
    host_spec, project = HOSTS[name], proxy_env.directory if name == "cursor" else proxy_env.directory / "elsewhere"
    write_file(project / host_spec.project, host_spec.format_config({"a": {**STUB_ENTRY, "args": ["--staging"]}}))
    file = host_spec.write(
        proxy_env,
        make_entries(host_spec, "ab"),
        **({"projects": {project.as_posix(): {}}} if name == "claude-code" else {}),
    )
    if name == "codex":
        write_file(file, f'{file.read_text()}\n[projects."{project.as_posix()}"]\ntrust_level = "trusted"\n')
    install(proxy_env, host_spec)
    assert list(load_proxy_config(proxy_env, host_spec)) == ["b"]


RULES = {
    "opencode": {"permission": {"a_drop": "deny"}},
    "zed": {"agent": {"tool_permissions": {"tools": {"mcp:a:drop": {"default": "deny"}}}}},
}


@pytest.mark.parametrize("name", RULES)
def test_project_server_with_user_rule_stays(proxy_env, name):
    host_spec = HOSTS[name]
    host_spec.write(proxy_env, {}, **RULES[name])
    install(
        proxy_env,
        host_spec,
        "--file",
        write_file(proxy_env.directory / host_spec.project, host_spec.format_config(make_entries(host_spec, "ab"))),
    )
    assert list(load_proxy_config(proxy_env, host_spec)) == ["b"]


def test_user_server_with_project_rule_stays(proxy_env):
    host_spec = HOSTS["opencode"]
    host_spec.write(proxy_env, make_entries(host_spec, "ab"))
    write_file(proxy_env.directory / host_spec.project, RULES["opencode"])
    install(proxy_env, host_spec)
    assert list(load_proxy_config(proxy_env, host_spec)) == ["b"]


@pytest.mark.parametrize("name", ["claude-code", "opencode"])
def test_rule_matches_sanitized_server_name(proxy_env, name):
    host_spec = HOSTS[name]
    write_file(proxy_env.home / ".claude/settings.json", {"permissions": {"deny": ["mcp__prod_db__drop"]}})
    host_spec.write(proxy_env, make_entries(host_spec, ["prod.db", "b"]), permission={"prod_db_drop": "deny"})
    install(proxy_env, host_spec)
    assert list(load_proxy_config(proxy_env, host_spec)) == ["b"]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("claude-desktop", "claude_desktop_config.json"),
        ("cline", "cline_mcp_settings.json"),
        ("claude-code", ".claude.json"),
    ],
)
def test_user_file_copy_is_not_a_scope(proxy_env, name, file):
    host_spec = HOSTS[name]
    host_spec.write(proxy_env, make_entries(host_spec, "a"))
    write_file(proxy_env.directory / file, host_spec.format_config(make_entries(host_spec, "a")))
    assert "a: moves" in install(proxy_env, host_spec)


@pytest.mark.parametrize("matcher", ["mcp__a.*", "mcp__a_.*", "mcp__(c|a)__drop"])
def test_server_matching_hook_stays(proxy_env, matcher):
    host_spec = HOSTS["claude-code"]
    write_file(proxy_env.home / ".claude/settings.json", {"hooks": {"PreToolUse": [{"matcher": matcher}]}})
    host_spec.write(proxy_env, make_entries(host_spec, "ab"))
    install(proxy_env, host_spec)
    assert list(load_proxy_config(proxy_env, host_spec)) == ["b"]


def test_invalid_project_file_does_not_block_uninstall(proxy_env):
    host_spec, project = HOSTS["claude-code"], proxy_env.directory / "elsewhere"
    host_spec.write(proxy_env, make_entries(host_spec, "a"), projects={project.as_posix(): {}})
    install(proxy_env, host_spec)
    write_file(project / ".mcp.json", "<<<<<<< unresolved merge conflict")
    assert run_cli(proxy_env, "uninstall", host_spec.name).returncode == 0 and list(host_spec.read(proxy_env)) == ["a"]


def test_uninstall_error_names_state_database(proxy_env):
    host_spec = HOSTS["cursor"]
    host_spec.write(proxy_env, make_entries(host_spec, "a"))
    install(proxy_env, host_spec)
    state = write_state(proxy_env.home / CURSOR / WORKSPACE, "cursor/disabledMcpServers", ["user-mcproxy"])
    assert str(state) in run_cli(proxy_env, "uninstall", host_spec.name).stderr


def test_project_toml_1_1_disables_server(proxy_env):
    host_spec = HOSTS["codex"]
    host_spec.write(proxy_env, make_entries(host_spec, "a"))
    toml_1_1 = '[mcp_servers.a]\nenabled = false\nenv = {\n  LEVEL = "debug",\n}\n'
    write_file(proxy_env.directory / host_spec.project, toml_1_1)
    run_cli(proxy_env, "install", host_spec.name)
    assert list(host_spec.read(proxy_env)) == ["a"]


@pytest.mark.parametrize(
    "settings", [{"tools": {"*_rm": False}}, {"permission": {"*": "ask"}}, {"permission": "ask"}], ids=str
)
def test_server_matching_wildcard_rule_stays(proxy_env, settings):
    host_spec = HOSTS["opencode"]
    host_spec.write(proxy_env, make_entries(host_spec, "a"), **settings)
    assert "a: stays" in install(proxy_env, host_spec, "--search")
