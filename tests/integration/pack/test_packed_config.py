"""The packed config keeps policy and variable references, and holds no secret or path of the packing machine."""

import json
import re

import pytest
from integration.pack.helpers import (
    NPX_ENTRY,
    find_files_containing,
    get_launch_info,
    get_output_directory,
    load_packed_entries,
    make_entry,
    move_to_target,
    pack_successfully,
)
from support import PROXY, get_text
from support.config_files import write_file

pytestmark = pytest.mark.usefixtures("mirror")

SECRET = "made-up-secret-0123456789"
URL = "http://127.0.0.1:1/mcp"
UNPACKABLE_ENTRIES = {
    "remote": {"url": URL},
    "container": make_entry("docker run -i --rm example/image"),
    "program": make_entry("made-up-program --stdio"),
    "script": make_entry("node /opt/example/index.js"),
    "project": make_entry("uv run --directory /opt/example server.py"),
}


def list_referenced_variables(proxy_env):
    return re.findall(r"\$\{(?:env:)?([A-Z][A-Z0-9_]*)\}", json.dumps(load_packed_entries(proxy_env)))


def test_output_has_proxy_and_usable_host_entry(proxy_env):
    output = pack_successfully(proxy_env, s=NPX_ENTRY)
    directory = get_output_directory(proxy_env)
    assert (directory / "mcproxy.py").read_bytes() == PROXY.read_bytes()
    assert "[1/1] s" in output and "Starting s" in output
    document, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    [entry] = document.get("mcpServers", document).values()
    assert proxy_env.connect([entry["command"], *entry["args"]]).list_names() == ["s__info", "s__drop"]


def test_defaults_and_tool_policy_are_kept(proxy_env):
    proxy_env.config["defaults"] = {"excludeTools": ["drop"], "env": {"MODE": "default"}}
    pack_successfully(proxy_env, s={**NPX_ENTRY, "prefix": "renamed", "confirm": ["info"]})
    target = move_to_target(proxy_env)
    host = target.start_host(capabilities={})
    assert host.list_names() == ["renamed__info"] and "confirm" in get_text(host.call("renamed__info"))
    host = target.start_host()
    host.input_responses["elicitation/create"] = {"action": "accept", "content": {"confirm": True}}
    assert get_launch_info(host, "renamed")["env"]["MODE"] == "default"


def test_host_file_and_later_config_keep_their_policy(proxy_env):
    proxy_env.config = None
    write_file(proxy_env.config_file, {"mcpServers": {"a": {"excludeTools": ["info"]}}})
    toml = '[mcp_servers.a]\ncommand = "npx"\nargs = ["-y", "fake-server"]\ndisabled_tools = ["drop"]\n'
    pack_successfully(proxy_env, "--config", write_file(proxy_env.directory / "config.toml", toml))
    target = move_to_target(proxy_env)
    assert target.run("check").returncode == 0 and target.start_host().list_names() == []


def test_variable_references_are_resolved_on_the_target(proxy_env):
    proxy_env.env["API_TOKEN"] = SECRET
    args = ["-y", "fake-server", "${userHome}", "~/notes", "${REGION:-eu}", "${$}{literal}"]
    output = pack_successfully(proxy_env, s={"command": "npx", "args": args, "env": {"API_TOKEN": "${API_TOKEN}"}})
    assert "API_TOKEN" in output
    target = move_to_target(proxy_env)
    assert find_files_containing(target.bundle, SECRET) == find_files_containing(target.bundle, proxy_env.home) == []
    target.env["API_TOKEN"] = "target value"
    info = get_launch_info(target.start_host(), "s")
    assert info["argv"] == [str(target.home), str(target.home / "notes"), "eu", "${literal}"]
    assert info["env"]["API_TOKEN"] == "target value"


def test_unset_variable_does_not_prevent_packing(proxy_env):
    output = pack_successfully(proxy_env, s={**NPX_ENTRY, "env": {"API_TOKEN": "${ONLY_ON_TARGET}"}})
    assert "ONLY_ON_TARGET" in output
    target = move_to_target(proxy_env)
    target.env["ONLY_ON_TARGET"] = "target value"
    assert get_launch_info(target.start_host(), "s")["env"]["API_TOKEN"] == "target value"


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "made-up", "env": {"API_TOKEN": SECRET}},
        {"command": "made-up", "env": {"DATABASE_URL": f"postgresql://user:{SECRET}@127.0.0.1/db"}},
        {"command": "made-up", "env": {"API_TOKEN": f"${{UNSET:-{SECRET}}}"}},
        {"command": "made-up", "env": {"HEADERS": json.dumps({"Authorization": f"Bearer {SECRET}"})}},
        make_entry(f"made-up --api-key {SECRET}"),
        make_entry(f"made-up --token={SECRET}"),
        make_entry(f"made-up postgresql://user:{SECRET}@127.0.0.1/db"),
        make_entry(f"made-up --header 'Authorization: Bearer {SECRET}'"),
        make_entry(f"docker run -e API_TOKEN={SECRET} example/image"),
        {"url": URL, "headers": {"Authorization": f"Bearer {SECRET}"}},
        {"url": f"{URL}?api_key={SECRET}"},
        {"url": URL, "oauth": {"clientId": "id", "clientSecret": SECRET}},
    ],
    ids=lambda entry: json.dumps(entry).replace(SECRET, "X"),
)
def test_literal_secret_becomes_a_listed_variable(proxy_env, entry):
    output = pack_successfully(proxy_env, s=entry)
    assert SECRET not in output and find_files_containing(get_output_directory(proxy_env), SECRET) == []
    [variable] = list_referenced_variables(proxy_env)
    assert variable in output


def test_setting_with_a_secret_like_name_is_kept(proxy_env):
    entry = {"command": "made-up", "env": {"MAX_TOKENS": "5000", "KEY_FILE": "/etc/example/key.pem"}}
    pack_successfully(proxy_env, s=entry)
    assert load_packed_entries(proxy_env) == {"s": entry}


def test_different_secrets_get_different_variables(proxy_env):
    entries = {name: {**NPX_ENTRY, "env": {"API_TOKEN": SECRET + name, "MODE": "fast"}} for name in ("a-b", "a_b")}
    pack_successfully(proxy_env, **entries)
    variables = list_referenced_variables(proxy_env)
    assert len(set(variables)) == 2
    target = move_to_target(proxy_env)
    target.env.update(zip(variables, ["first", "second"], strict=True))
    host = target.start_host()
    tool_names = [name for name in host.list_names() if "__info" in name]
    assert [json.loads(get_text(host.call(name)))["env"]["API_TOKEN"] for name in tool_names] == ["first", "second"]


def test_secret_in_defaults_or_another_file_is_not_packed(proxy_env):
    write_file(proxy_env.directory / "server.env", f"OTHER_TOKEN={SECRET}\n")
    write_file(proxy_env.directory / "key.txt", SECRET)
    proxy_env.config["defaults"] = {"env": {"API_TOKEN": SECRET}}
    output = pack_successfully(proxy_env, s={**NPX_ENTRY, "envFile": "server.env", "env": {"KEY": "${file:key.txt}"}})
    directory = get_output_directory(proxy_env)
    assert find_files_containing(directory, SECRET) == find_files_containing(directory, proxy_env.directory) == []
    variables = list_referenced_variables(proxy_env)
    assert len(variables) == 3 and all(variable in output for variable in variables)


def test_mirror_credentials_are_not_packed(proxy_env, registry):
    url = registry.url.replace("://", f"://user:{SECRET}@")
    write_file(proxy_env.home / ".npmrc", f"registry={url}/npm/\nupdate-notifier=false\n")
    output = pack_successfully(proxy_env, s=NPX_ENTRY)
    assert SECRET not in output and find_files_containing(get_output_directory(proxy_env), SECRET) == []


def test_unpackable_entries_are_kept_and_named(proxy_env):
    output = pack_successfully(proxy_env, **UNPACKABLE_ENTRIES)
    assert load_packed_entries(proxy_env) == UNPACKABLE_ENTRIES
    requirements = ["network", "docker", "made-up-program", "/opt/example/index.js", "uv"]
    for name, requirement in zip(UNPACKABLE_ENTRIES, requirements, strict=True):
        assert re.search(rf"(?i)\b{name}\b.*{requirement}", output), output


@pytest.mark.parametrize("command_line", ["cmd /c ''", "cmd /c ' '", "npx -y ''"])
def test_empty_command_or_package_is_kept_and_named(proxy_env, command_line):
    entry = make_entry(command_line)
    assert "s is kept as it is" in pack_successfully(proxy_env, s=entry)
    assert load_packed_entries(proxy_env) == {"s": entry}


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"cwd": "sub"}, "${configDir}/sub"),
        ({"cwd": "${PROJECT}"}, "${PROJECT}"),
        ({"caFile": "ca.pem"}, "${configDir}/ca.pem"),
        ({"args": ["sub/data.db", "@scope/name", "--stdio"]}, "sub/data.db"),
        ({"args": ["data.db"], "cwd": "sub"}, "data.db, ${configDir}/sub"),
        ({"args": ["--db=./absent.db", "--mode=fast", "~/notes"]}, "./absent.db, ~/notes"),
        ({"env": {"DATA": "sub", "MODE": "fast", "UNSET": None}}, "sub"),
    ],
    ids=str,
)
def test_local_paths_are_named(proxy_env, keys, expected):
    write_file(proxy_env.directory / "sub/data.db", "")
    entry = {"command": "made-up", **keys}
    assert f"must exist on the target: {expected}\n" in pack_successfully(proxy_env, s=entry)
    assert load_packed_entries(proxy_env) == {"s": entry}


def test_only_selects_servers(proxy_env):
    pack_successfully(proxy_env, "--only", "remote", **UNPACKABLE_ENTRIES, absent=make_entry("npx fake-absent"))
    assert list(load_packed_entries(proxy_env)) == ["remote"]


def test_disabled_server_is_left_out_and_named(proxy_env):
    output = pack_successfully(proxy_env, unused={**NPX_ENTRY, "disabled": True})
    assert load_packed_entries(proxy_env) == {} and re.search("unused.*disabled", output)
