"""`uninstall` keeps the edits made since, in either file."""

import hashlib
import json
from pathlib import Path

import pytest
from integration.config.host_files import HOSTS, parametrize_hosts
from integration.install.helpers import (
    STUB_ENTRY,
    edit_json,
    get_proxy_config_path,
    get_stay_reason,
    install,
    load_proxy_config,
    make_entries,
    replace_text,
    snapshot_files,
    uninstall,
)
from support.config_files import run_cli, write_file

CURSOR = HOSTS["cursor"]
FORMAT_1_FILE = Path(__file__).with_name("format_1.json")


def install_servers(proxy_env, host_spec=CURSOR, names="ab"):
    file = host_spec.write(proxy_env, make_entries(host_spec, names))
    install(proxy_env, host_spec)
    return file


def edit_proxy_servers(proxy_env, host_spec, change):
    edit_json(get_proxy_config_path(proxy_env, host_spec), lambda config: change(config["mcpServers"]))


def test_host_file_edits_and_comments_are_kept(proxy_env):
    text = '{"theme": "dark", "mcpServers": {\n  "a": {"command": "x" /* why */},\n  "b": {"command": "y"}\n}}'
    file = write_file(proxy_env.home / CURSOR.path, text)
    install(proxy_env, CURSOR)
    replace_text(file, '"dark"', '"light" /* new */')
    uninstall(proxy_env, CURSOR)
    assert file.read_text().split() == text.replace('"dark"', '"light" /* new */').split()


def test_rewritten_host_file_keeps_server_order(proxy_env):
    host_spec = HOSTS["claude-code"]
    file = install_servers(proxy_env, host_spec, "abc")
    edit_json(
        file, lambda config: (config.update(starts=7), config["mcpServers"].update(make_entries(host_spec, ["new"])))
    )
    uninstall(proxy_env, host_spec)
    assert list(host_spec.read(proxy_env).items()) == list(make_entries(host_spec, ["a", "b", "c", "new"]).items())
    assert json.loads(file.read_bytes())["starts"] == 7


@parametrize_hosts()
def test_proxy_config_edits_are_translated(proxy_env, host_spec):
    def change(servers):
        servers["a"].update(args=["new"], env={"A": "${WORD}" if host_spec.variable else "word"}, lazy=True)
        servers["added"] = servers.pop("b")

    install_servers(proxy_env, host_spec)
    edit_proxy_servers(proxy_env, host_spec, change)
    uninstall(proxy_env, host_spec)
    restored = host_spec.read(proxy_env)
    assert restored.pop("a") == host_spec.make_entry(
        {**STUB_ENTRY, "args": ["new"], "env": {"A": (host_spec.variable or "%.0sword") % "WORD"}}
    )
    assert list(restored) == ["added"] and restored["added"]["command"] == host_spec.make_entry(STUB_ENTRY)["command"]


@pytest.mark.parametrize(
    ("name", "added", "expected"),
    [
        ("codex", {"disabled": True, "excludeTools": ["x"]}, {"enabled": False, "disabled_tools": ["x"]}),
        ("roo", {"disabled": True, "callTimeoutSeconds": 90}, {"disabled": True, "timeout": 90}),
        ("gemini", {"includeTools": ["x"], "callTimeoutSeconds": 90}, {"includeTools": ["x"], "timeout": 90_000}),
    ],
)
def test_supported_setting_is_restored(proxy_env, name, added, expected):
    host_spec = HOSTS[name]
    install_servers(proxy_env, host_spec, "a")
    edit_proxy_servers(proxy_env, host_spec, lambda servers: servers["a"].update(added))
    uninstall(proxy_env, host_spec)
    assert host_spec.read(proxy_env) == {"a": host_spec.make_entry({**STUB_ENTRY, **expected})}


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("cursor", {"readOnly": True}),
        ("cursor", {"excludeTools": ["x"]}),
        ("gemini", {"disabled": True}),
        ("claude-code", {"disabled": True}),
        ("codex", {"excludeTools": ["delete_*"]}),
    ],
    ids=["mcproxy-only key", "no filter key", "ignored disable key", "no disable key", "no globs"],
)
def test_unsupported_setting_keeps_server_in_proxy(proxy_env, name, policy):
    host_spec = HOSTS[name]
    install_servers(proxy_env, host_spec)
    edit_proxy_servers(proxy_env, host_spec, lambda servers: servers["a"].update(policy))
    assert "a: stays" in uninstall(proxy_env, host_spec)
    assert sorted(host_spec.read(proxy_env)) == ["b", "mcproxy"] and list(load_proxy_config(proxy_env, host_spec)) == [
        "a"
    ]
    edit_proxy_servers(proxy_env, host_spec, lambda servers: servers["a"].pop(*policy))
    uninstall(proxy_env, host_spec)
    assert host_spec.read(proxy_env) == make_entries(host_spec, "ab")


def test_default_policy_keeps_all_servers_in_proxy(proxy_env):
    install_servers(proxy_env)
    edit_json(get_proxy_config_path(proxy_env, CURSOR), lambda config: config.update(defaults={"confirm": True}))
    uninstall(proxy_env, CURSOR)
    assert list(CURSOR.read(proxy_env)) == ["mcproxy"] and list(load_proxy_config(proxy_env, CURSOR)) == ["a", "b"]


@pytest.mark.parametrize("restriction", [{"disabled": True}, {"disabledTools": ["a__drop"]}], ids=["off", "filter"])
def test_restricted_proxy_entry_blocks_uninstall(proxy_env, restriction):
    host_spec = HOSTS["roo"]
    edit_json(install_servers(proxy_env, host_spec), lambda config: config["mcpServers"]["mcproxy"].update(restriction))
    before = snapshot_files(proxy_env)
    completed = run_cli(proxy_env, "uninstall", host_spec.name)
    assert (
        completed.returncode == 2
        and "disable setting or a filter" in completed.stderr
        and snapshot_files(proxy_env) == before
    )


def test_invalid_entry_does_not_block_other_servers(proxy_env):
    host_spec = HOSTS["cline"]
    file = install_servers(proxy_env, host_spec, "a")
    edit_proxy_servers(
        proxy_env, host_spec, lambda servers: servers.update(empty={}, slow={**STUB_ENTRY, "callTimeoutSeconds": "90"})
    )
    edit_json(file, lambda config: config["mcpServers"].update(make_entries(host_spec, "b")))
    install(proxy_env, host_spec)
    uninstall(proxy_env, host_spec)
    assert sorted(host_spec.read(proxy_env)) == ["a", "b", "mcproxy"] and sorted(
        load_proxy_config(proxy_env, host_spec)
    ) == ["empty", "slow"]


def test_name_conflict_keeps_both_entries(proxy_env):
    edit_json(install_servers(proxy_env), lambda config: config["mcpServers"].update(a={"command": "newer"}))
    uninstall(proxy_env, CURSOR)
    assert CURSOR.read(proxy_env) == {"a": {"command": "newer"}, "b": STUB_ENTRY} and list(
        load_proxy_config(proxy_env, CURSOR)
    ) == ["a"]


@pytest.mark.parametrize("deleted", ["config", "section"])
def test_record_restores_servers(proxy_env, deleted):
    file = install_servers(proxy_env)
    get_proxy_config_path(proxy_env, CURSOR).unlink() if deleted == "config" else write_file(file, "{}")
    uninstall(proxy_env, CURSOR)
    assert CURSOR.read(proxy_env) == make_entries(CURSOR, "ab")


@pytest.mark.parametrize("unreadable", ["host", "config", "record", "newer record"])
def test_unreadable_file_blocks_uninstall(proxy_env, unreadable):
    file = install_servers(proxy_env)
    (record,) = proxy_env.home.rglob("installs/*.json")
    path = {"host": file, "config": get_proxy_config_path(proxy_env, CURSOR)}.get(unreadable, record)
    write_file(path, {"version": 2} if unreadable == "newer record" else path.read_bytes()[:-9])
    before = snapshot_files(proxy_env)
    completed = run_cli(proxy_env, "uninstall", "cursor")
    assert completed.returncode and path.name in completed.stderr and snapshot_files(proxy_env) == before


@pytest.mark.parametrize("added_text", ["", "// edited\n"], ids=["untouched", "edited"])
def test_format_1_record_is_supported(proxy_env, added_text):
    """Users hold records like this one. Never regenerate it: a new format gets a new file beside it."""
    stored = json.loads(FORMAT_1_FILE.read_bytes())
    file = write_file(proxy_env.home / CURSOR.path, added_text + stored["host"])
    config = write_file(get_proxy_config_path(proxy_env, CURSOR), stored["config"])
    name = hashlib.sha256(json.dumps(str(file.resolve())).encode()).hexdigest()[:12]
    record = {**stored["record"], "file": str(file), "config": str(config)}
    write_file(proxy_env.home / f".local/state/mcproxy/installs/cursor-{name}.json", record)
    uninstall(proxy_env, CURSOR)
    assert snapshot_files(proxy_env) == {file: (added_text + record["before"]).encode()}


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry["args"].extend(["--only", "a"]),
        lambda entry: entry["args"].extend(["--config", "policy.json"]),
        lambda entry: entry.update(env={"MY_TOKEN": "made-up-secret"}),
    ],
    ids=["only", "second config", "variable"],
)
def test_customized_proxy_entry_blocks_uninstall(proxy_env, change):
    edit_json(install_servers(proxy_env, CURSOR), lambda config: change(config["mcpServers"]["mcproxy"]))
    before = snapshot_files(proxy_env)
    assert run_cli(proxy_env, "uninstall", "cursor").returncode == 2 and snapshot_files(proxy_env) == before


@pytest.mark.parametrize("variable", ["${python}", "${configDir}/server", "${file:key}"])
def test_proxy_only_variable_keeps_server_in_proxy(proxy_env, variable):
    install_servers(proxy_env, CURSOR)
    edit_proxy_servers(
        proxy_env, CURSOR, lambda servers: servers.update(added={"command": "made-up", "args": [variable]})
    )
    uninstall(proxy_env, CURSOR)
    assert "added" not in CURSOR.read(proxy_env) and list(load_proxy_config(proxy_env, CURSOR)) == ["added"]


def test_commented_out_server_is_not_deleted(proxy_env):
    install_servers(proxy_env, CURSOR)
    comment = '// "parked": {"command": "made-up", "env": {"KEY": "the only copy"}},'
    replace_text(get_proxy_config_path(proxy_env, CURSOR), '"mcpServers": {', f'"mcpServers": {{\n{comment}')
    uninstall(proxy_env, CURSOR)
    assert any(b"the only copy" in data for data in snapshot_files(proxy_env).values())


def test_proxy_entry_env_file_blocks_uninstall(proxy_env):
    edit_json(
        install_servers(proxy_env, CURSOR), lambda config: config["mcpServers"]["mcproxy"].update(envFile="/keys.env")
    )
    before = snapshot_files(proxy_env)
    assert run_cli(proxy_env, "uninstall", "cursor").returncode == 2 and snapshot_files(proxy_env) == before


@pytest.mark.parametrize("variable", ["${workspaceFolder}", "${userHome}/data", "${env:https_proxy}"])
def test_host_variable_is_restored(proxy_env, variable):
    host_spec = HOSTS["vscode"]
    install_servers(proxy_env, host_spec)
    edit_proxy_servers(proxy_env, host_spec, lambda servers: servers["a"].update(args=[variable]))
    uninstall(proxy_env, host_spec)
    assert host_spec.read(proxy_env)["a"]["args"] == [variable]


def test_unescaped_tilde_is_restored(proxy_env):
    host_spec = HOSTS["claude-desktop"]
    host_spec.write(proxy_env, {"a": {"command": "made-up", "args": ["~/Documents"]}})
    install(proxy_env, host_spec)
    for file in (
        get_proxy_config_path(proxy_env, host_spec),
        *proxy_env.home.glob(".local/state/mcproxy/installs/*.json"),
    ):
        file.write_text(file.read_text().replace("${~}", "~"))  # as 0.1.0 wrote it
    edit_proxy_servers(proxy_env, host_spec, lambda servers: servers["a"].update(env={"LEVEL": "debug"}))
    uninstall(proxy_env, host_spec)
    assert host_spec.read(proxy_env) == {
        "a": {"command": "made-up", "args": ["~/Documents"], "env": {"LEVEL": "debug"}}
    }


def test_allow_all_filter_is_restored(proxy_env):
    host_spec = HOSTS["copilot"]
    host_spec.write(proxy_env, {"a": {"type": "local", "command": "made-up", "tools": ["*"]}})
    install(proxy_env, host_spec)
    (record,) = proxy_env.home.glob(".local/state/mcproxy/installs/*.json")
    edit_json(record, lambda stored: stored["servers"]["a"]["spec"].update(includeTools=["*"]))  # as 0.1.0 wrote it
    edit_proxy_servers(proxy_env, host_spec, lambda servers: servers["a"].update(includeTools=["*"], args=["-x"]))
    uninstall(proxy_env, host_spec)
    assert host_spec.read(proxy_env) == {"a": {"type": "local", "command": "made-up", "tools": ["*"], "args": ["-x"]}}


@pytest.mark.parametrize(
    ("settings", "defaults", "expected"),
    [
        ({"readOnly": True, "pin": True}, {}, ["readOnly", "pin"]),
        ({"excludeTools": ["drop"]}, {}, ["excludeTools"]),
        ({"args": ["${python}"]}, {}, ["args"]),
        ({}, {"confirm": True}, ["confirm", "defaults"]),
    ],
    ids=["policy", "filter", "variable", "defaults"],
)
def test_stay_reason_names_unsupported_settings(proxy_env, settings, defaults, expected):
    install_servers(proxy_env)
    edit_proxy_servers(proxy_env, CURSOR, lambda servers: servers["a"].update(settings, lazy=True))
    edit_json(get_proxy_config_path(proxy_env, CURSOR), lambda config: config.update(defaults=defaults))
    reason = get_stay_reason(uninstall(proxy_env, CURSOR), "a")
    assert [name for name in expected if name not in reason] == [] and "lazy" not in reason


def test_wildcard_rule_does_not_block_uninstall(proxy_env):
    host_spec = HOSTS["opencode"]
    edit_json(install_servers(proxy_env, host_spec), lambda config: config.update(permission={"*": "ask"}))
    uninstall(proxy_env, host_spec)
    assert sorted(host_spec.read(proxy_env)) == ["a", "b"]


def test_install_keeps_server_whose_target_entry_has_wrong_type(proxy_env):
    CURSOR.write(proxy_env, make_entries(CURSOR, "a"))
    target = write_file(proxy_env.directory / "target.json", {"mcpServers": {"a": 5}})
    assert "another server" in get_stay_reason(install(proxy_env, CURSOR, "--config", target, "--dry-run"), "a")


def test_install_ignores_projects_of_wrong_type(proxy_env):
    CURSOR.write(proxy_env, make_entries(CURSOR, "a"), projects=5)
    assert "a: moves" in install(proxy_env, CURSOR)


@pytest.mark.parametrize(
    "command, key", [("install", "mcpServers"), ("uninstall", "mcpServers"), ("uninstall", "defaults")]
)
def test_proxy_config_member_of_wrong_type_is_named(proxy_env, command, key):
    install_servers(proxy_env)
    edit_json(get_proxy_config_path(proxy_env, CURSOR), lambda config: config.update({key: 5}))
    completed = run_cli(proxy_env, command, "cursor")
    assert completed.returncode == 2 and key in completed.stderr


def test_proxy_entry_of_wrong_type_is_named(proxy_env):
    edit_json(install_servers(proxy_env), lambda config: config["mcpServers"].update(mcproxy=5, c=STUB_ENTRY))
    completed = run_cli(proxy_env, "install", "cursor")
    assert completed.returncode == 2 and '"mcproxy": expected an object' in completed.stderr


def test_disabled_server_is_restored_after_the_named_command(proxy_env):
    install_servers(proxy_env)
    edit_proxy_servers(proxy_env, CURSOR, lambda servers: servers["a"].update(disabled=True))
    reason = get_stay_reason(uninstall(proxy_env, CURSOR), "a")
    assert "enable a" in reason and "remove a" in reason
    assert run_cli(proxy_env, "enable", "a").returncode == 0
    uninstall(proxy_env, CURSOR)
    assert CURSOR.read(proxy_env) == make_entries(CURSOR, "ab")
