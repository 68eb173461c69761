"""A later `--config` entry without `command` or `url` is merged over the earlier entry."""

import pytest
from support import get_text, wait_until
from support.config_files import (
    make_config_args,
    make_server_entry,
    run_check,
    run_cli,
    start_proxy,
    write_atomically,
    write_file,
)
from support.messages import get_process_info

TOOLS = ["run", "read", "write", {"name": "peek", "annotations": {"readOnlyHint": True}}]


def write_configs(proxy_env, earlier_keys, later_keys):
    """Return the paths of two configs, in different directories, that both have an entry for the server "s"."""
    entry = make_server_entry(proxy_env, tools=TOOLS, **earlier_keys)
    return [
        write_file(proxy_env.directory / "user/config.json", {"mcpServers": {"s": entry}}),
        write_file(proxy_env.directory / "project/config.json", {"mcpServers": {"s": later_keys}}),
    ]


@pytest.mark.parametrize(
    "earlier_keys, later_keys, expected_tools",
    [
        ({}, {"includeTools": ["read"]}, ["read"]),
        ({}, {"readOnly": True}, ["peek"]),
        ({}, {"disabled": True}, []),
        ({"excludeTools": ["write"]}, {"excludeTools": ["run"]}, ["read", "peek"]),
        ({"excludeTools": ["write"]}, {"includeTools": ["read", "write"]}, ["read"]),
        ({"excludeTools": ["write"]}, {"lazy": True}, ["run", "read", "peek"]),
        ({"disabledTools": ["write"]}, {"excludeTools": ["run"]}, ["read", "peek"]),
        ({"includeTools": ["read", "peek"]}, {"includeTools": ["read", "write"]}, ["read"]),
        ({"readOnly": True}, {"includeTools": ["peek", "write"]}, ["peek"]),
        ({"disabled": True}, {"includeTools": ["read"]}, []),
        ({"disabled": True}, {"disabled": False, "includeTools": ["read"]}, ["read"]),
    ],
    ids=str,
)
def test_later_entry_narrows_tools(proxy_env, earlier_keys, later_keys, expected_tools):
    host = start_proxy(proxy_env, *write_configs(proxy_env, earlier_keys, later_keys))
    assert host.list_names() == [f"s__{tool}" for tool in expected_tools]


@pytest.mark.parametrize("earlier_value", [["write"], True])
def test_earlier_confirmation_is_kept(proxy_env, earlier_value):
    paths = write_configs(proxy_env, {"confirm": earlier_value}, {"confirm": ["read"]})
    host = start_proxy(proxy_env, *paths, capabilities={})
    for tool in "read", "write":
        result = host.call(f"s__{tool}")
        assert result["isError"] and "confirm" in get_text(result)


def test_paths_resolve_against_the_file_that_has_them(proxy_env):
    earlier_keys = {"cwd": ".", "env": {"A": "${configDir}", "B": "earlier"}}
    earlier, later = write_configs(proxy_env, earlier_keys, {"env": {"B": "${configDir}"}})
    process_info = get_process_info(start_proxy(proxy_env, earlier, later))
    assert process_info["cwd"] == process_info["env"]["A"] == str(earlier.parent)
    assert process_info["env"]["B"] == str(later.parent)


def test_entry_with_command_replaces_earlier_entry(proxy_env):
    paths = write_configs(proxy_env, {"env": {"A": "earlier"}}, make_server_entry(proxy_env))
    assert "A" not in get_process_info(start_proxy(proxy_env, *paths))["env"]


def test_misspelt_key_fails_the_server(proxy_env):
    paths = write_configs(proxy_env, {}, {"excludeTool": ["write"]})
    assert "excludeTools" in run_check(proxy_env, *paths)["s"]["error"]


def test_partial_entry_needs_an_earlier_entry(proxy_env):
    earlier, later = write_configs(proxy_env, {}, {"readOnly": True})
    assert "command" in run_check(proxy_env, later)["s"]["error"]


def test_edit_of_later_file_is_reloaded(proxy_env):
    earlier, later = write_configs(proxy_env, {}, {"includeTools": ["read"]})
    host = start_proxy(proxy_env, earlier, later)
    assert host.list_names() == ["s__read"]
    write_atomically(later, {"mcpServers": {"s": {"includeTools": ["write"]}}})
    wait_until(lambda: host.list_names() == ["s__write"])


RENAME = {"toolOverrides": {"write": {"name": "z"}}}


@pytest.mark.parametrize("later_keys", [{"prefix": ""}, {"prefix": "t"}, RENAME], ids=str)
@pytest.mark.parametrize("pattern", ["*__write*", "s__write*", "write.all", "public name"])
@pytest.mark.parametrize("key", ["excludeTools", "confirm"])
def test_restriction_survives_renaming(proxy_env, key, pattern, later_keys):
    earlier_keys = {"toolOverrides": {"write": {"name": "write.all"}}}  # an invalid name, which is hashed
    if pattern == "public name":
        pattern = start_proxy(proxy_env, *write_configs(proxy_env, earlier_keys, {})).list_names()[2]
    host = start_proxy(
        proxy_env, *write_configs(proxy_env, {**earlier_keys, key: [pattern]}, later_keys), capabilities={}
    )
    outcomes = [bool(host.call(name).get("isError")) for name in host.list_names()]
    assert outcomes == ([False, False, True, False] if key == "confirm" else [False, False, False])


def test_tool_overrides_merge_by_member(proxy_env):
    earlier_keys = {"toolOverrides": {"write": {"description": "Earlier."}, "read": {"description": "Earlier."}}}
    later_keys = {"toolOverrides": {"write": {"name": "z"}, "read": {"name": "get"}}, "excludeTools": ["z"]}
    host = start_proxy(proxy_env, *write_configs(proxy_env, earlier_keys, later_keys))
    assert host.list_names() == ["s__run", "s__get", "s__peek"]
    assert host.request("tools/list")["tools"][1]["description"] == "Earlier."


def test_pack_rejects_renaming_after_a_restriction(proxy_env):
    paths = write_configs(proxy_env, {"excludeTools": ["*__write"]}, {"prefix": ""})
    completed = run_cli(proxy_env, "pack", "packed", *make_config_args(proxy_env, paths))
    assert completed.returncode == 1 and "merge" in completed.stderr
