"""`add`, `remove`, `enable` and `disable` change only the bytes of one entry."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from integration.management.helpers import edit_config, get_edit_error, load_entries, run_edit, run_successfully
from support import wait_until
from support.config_files import FILE_ENCODERS, get_states, run_check, start_proxy, write_file
from support.processes import posix_only, wait_for_exit
from support.supervision import call_succeeds

JSONC = """// Grüße
{
\t"mcpServers": {
\t\t// before zeta
\t\t"zeta": { "command": "made-up", "args": ["é", "\\u00e9", 1.50] }, // after zeta
\t\t"s": {
\t\t\t"command": "made-up" // inside s
\t\t},
\t\t/* before alpha */ "alpha": {"command":"made-up",},
\t},
\t"defaults": { "lazy": true }
}
"""
TOML = """# Grüße
model = "made-up"

[mcp_servers.zeta]  # after zeta
command = 'made-up'

[mcp_servers.s]
command = "made-up"  # inside s

[mcp_servers.s.env]
MODE = "fast"

# before alpha
[mcp_servers.alpha]
command = "made-up"
"""
FILES = {
    "jsonc": ("config.json", JSONC.encode()),
    "minified": ("config.json", b'{"mcpServers":{"zeta":{"command":"made-up"},"s":{"command":"made-up"}}}'),
    "disabled false": ("config.json", b'{"mcpServers": {"s": {"disabled": false, "command": "made-up"}}}'),
    "spaced flag": ("config.json", b'{"mcpServers": {"s": { "disabled": false , "command": "made-up"}}}'),
    "vscode": ("mcp.json", b'{\n  "servers": {\n    "s": {\n      "command": "made-up"\n    }\n  }\n}'),
    "opencode": ("opencode.json", b'{"mcp": {"s": {"type": "local", "command": ["made-up"], "enabled": true}}}'),
    "toml": ("config.toml", TOML.encode()),
    **{name: ("config.json", encode(JSONC)) for name, encode in FILE_ENCODERS.items()},
}


@pytest.fixture(params=FILES.values(), ids=FILES)
def original_bytes(request, proxy_env):
    """Write each of `FILES` as the config, and return its content."""
    file_name, content = request.param
    proxy_env.config, proxy_env.config_file = None, write_file(proxy_env.directory / file_name, content)
    return content


def test_disable_and_enable_restore_the_bytes(proxy_env, original_bytes):
    edit_config(proxy_env, "disable", "s")
    states = get_states(run_check(proxy_env))
    assert [name for name, state in states.items() if state == "disabled"] == ["s"]
    edit_config(proxy_env, "enable", "s")
    assert proxy_env.config_file.read_bytes() == original_bytes


def test_add_appends_and_keeps_existing_bytes(proxy_env, original_bytes):
    edit_config(proxy_env, "add", "added", "--no-check", "--env", "A=b", "--", "made-up-北京", "x")
    name, row = run_check(proxy_env).popitem()
    assert name == "added" and "made-up-北京" in row["error"]
    edited_bytes = iter(proxy_env.config_file.read_bytes())
    assert all(byte in edited_bytes for byte in original_bytes), "the original is not a subsequence"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_add_and_remove_restore_the_bytes(proxy_env, encoding):
    original_bytes = JSONC.replace("\n", "\r\n").encode(encoding)
    write_file(proxy_env.config_file, original_bytes)
    edit_config(proxy_env, "add", "added", "--no-check", "--", "made-up")
    assert "\n" not in proxy_env.config_file.read_bytes().decode(encoding).replace("\r\n", "")
    edit_config(proxy_env, "remove", "added")
    assert proxy_env.config_file.read_bytes() == original_bytes


@pytest.mark.parametrize("file_name, text", [("config.json", JSONC), ("config.toml", TOML)], ids=["jsonc", "toml"])
def test_remove_keeps_other_entries_and_their_comments(proxy_env, file_name, text):
    proxy_env.config_file = write_file(proxy_env.directory / file_name, text)
    edit_config(proxy_env, "remove", "s")
    edited_text = proxy_env.config_file.read_text(encoding="utf-8")
    assert all(comment in edited_text for comment in ("Grüße", "after zeta", "before alpha"))
    assert "MODE" not in edited_text and list(run_check(proxy_env)) == ["zeta", "alpha"]


def test_repeated_disable_or_enable_changes_nothing(proxy_env):
    write_file(proxy_env.config_file, JSONC)
    for command in "disable", "enable":
        edit_config(proxy_env, command, "s")
        edited_bytes = proxy_env.config_file.read_bytes()
        assert "already" in edit_config(proxy_env, command, "s")
        assert proxy_env.config_file.read_bytes() == edited_bytes


@pytest.mark.parametrize(
    "config",
    [
        {"mcpServers": {"s": {"command": "made-up", "disabled": True}}},
        {"mcpServers": {"s": {"command": "made-up", "enabled": False}}},
        {"mcpServers": {"s": {"command": "made-up"}}, "defaults": {"disabled": True}},
    ],
    ids=["disabled", "enabled", "defaults"],
)
def test_enable_overrides_each_way_of_disabling(proxy_env, config):
    write_file(proxy_env.config_file, config)
    edit_config(proxy_env, "enable", "s")
    assert "made-up" in run_check(proxy_env)["s"]["error"]


@pytest.mark.parametrize("command", ["remove", "enable", "disable"])
def test_unknown_server_gets_suggestion(proxy_env, command):
    write_file(proxy_env.config_file, JSONC)
    error = get_edit_error(proxy_env, command, "alpah")
    assert "alpah" in error and "alpha" in error


@pytest.mark.parametrize("args", [["add", "n", "--", "x"], ["remove", "s"], ["disable", "s"]], ids=lambda args: args[0])
def test_syntax_error_changes_nothing(proxy_env, args):
    write_file(proxy_env.config_file, '{"mcpServers": {"s": {"command": "x"}\n"t": {}}}')
    assert "config.json:2:1" in get_edit_error(proxy_env, *args)


def test_invalid_entry_can_be_disabled_and_removed(proxy_env):
    write_file(proxy_env.config_file, {"mcpServers": {"s": {"command": "x", "args": "one string"}}})
    edit_config(proxy_env, "disable", "s")
    edit_config(proxy_env, "remove", "s")
    assert load_entries(proxy_env) == {}


@posix_only
def test_write_is_atomic_and_keeps_symlink_and_mode(proxy_env):
    target = write_file(proxy_env.directory / "dotfiles/servers.json", JSONC)
    target.chmod(0o640)
    proxy_env.config_file.symlink_to(target)
    with target.open(encoding="utf-8") as concurrent_reader:
        edit_config(proxy_env, "remove", "s")
        assert concurrent_reader.read() == JSONC
    assert proxy_env.config_file.is_symlink() and "inside s" not in target.read_text(encoding="utf-8")
    assert target.stat().st_mode & 0o777 == 0o640 and list(target.parent.iterdir()) == [target]


def test_concurrent_edits_are_not_lost(proxy_env):
    write_file(proxy_env.config_file, json.dumps({"mcpServers": {}}))
    names = [f"s{index}" for index in range(6)]
    with ThreadPoolExecutor(len(names)) as executor:
        list(executor.map(lambda name: edit_config(proxy_env, "add", name, "--no-check", "--", "x"), names))
    assert sorted(load_entries(proxy_env)) == names


def test_running_proxy_picks_up_each_edit(proxy_env):
    server, other = proxy_env.add_server("s", tools=["echo"]), proxy_env.add_server("other", tools=["echo"])
    host = start_proxy(proxy_env)
    assert call_succeeds(host, "s")
    for command, expected_names in ("disable", []), ("enable", ["s__echo"]), ("remove", []):
        edit_config(proxy_env, command, "s")
        wait_until(lambda expected_names=expected_names: host.list_names() == [*expected_names, "other__echo"])
    wait_for_exit(server.get_pids())
    assert len(other.get_pids()) == 1


@pytest.mark.parametrize("entry_text", ['{ "disabled": false }', "{}", '{ "lazy": true }'])
def test_disable_and_enable_in_overlay(proxy_env, entry_text):
    proxy_env.config["mcpServers"]["s"] = {"command": "made-up"}
    text = '{"mcpServers":{"s":' + entry_text + "}}"
    overlay = write_file(proxy_env.directory / "overlay.json", text)
    config_args = ["--config", proxy_env.config_file, "--config", overlay]
    run_successfully(proxy_env, "disable", "s", *config_args)
    assert get_states(run_check(proxy_env, proxy_env.config_file, overlay)) == {"s": "disabled"}
    run_successfully(proxy_env, "enable", "s", *config_args)
    assert overlay.read_text() == text


@pytest.mark.parametrize("file_name, text", [("config.json", JSONC), ("config.toml", TOML)], ids=["jsonc", "toml"])
def test_inserted_flag_is_kept_if_removal_has_no_effect(proxy_env, file_name, text):
    proxy_env.config_file = write_file(proxy_env.directory / file_name, text)
    edit_config(proxy_env, "disable", "s")
    defaults = write_file(proxy_env.directory / "defaults.json", {"defaults": {"disabled": True}})
    edit_config(proxy_env, "enable", "s", "--config", defaults)
    assert "made-up" in run_check(proxy_env, proxy_env.config_file, defaults)["s"]["error"]


@pytest.mark.parametrize("open_count", [2, 3])
def test_write_by_another_program_is_not_overwritten(proxy_env, open_count):
    """A comment is appended just before the subcommand opens the file for the `open_count`th time."""
    write_file(proxy_env.config_file, JSONC)
    proxy_env.setup_code = f"""
import sys
opens = []
def append_comment(event, args):
    if event == "open" and args[0] == {str(proxy_env.config_file)!r}:
        opens.append(args)
        if len(opens) == {open_count}:
            with open(args[0], "a") as file:
                file.write("// appended")
sys.addaudithook(append_comment)
"""
    run_edit(proxy_env, "remove", "s")
    assert proxy_env.config_file.read_bytes().endswith(b"// appended")
