"""Config and env file encodings, syntax and error messages."""

import json

import pytest
from integration.config.host_files import HOSTS, supports_toml_1_1
from support.config_files import (
    FILE_ENCODERS,
    get_config_error,
    make_server_entry,
    run_check,
    run_cli,
    start_proxy,
    write_file,
)
from support.messages import get_process_info

UNICODE_TEXT = "Zoë 北京 // /* # ,]"


@pytest.mark.parametrize("encode", FILE_ENCODERS.values(), ids=FILE_ENCODERS)
def test_encodings_and_line_endings(proxy_env, encode):
    write_file(proxy_env.directory / ".env", encode(f'# café\nA="{UNICODE_TEXT}"\nB=bare\n'))
    text = json.dumps(
        {"mcpServers": {"j": make_server_entry(proxy_env, UNICODE_TEXT, envFile=".env")}}, indent=2, ensure_ascii=False
    )
    toml = HOSTS["codex"].format_config({"t": make_server_entry(proxy_env, "WORD")}).replace("WORD", UNICODE_TEXT)
    files = (
        write_file(proxy_env.directory / "c.json", encode("// café\n" + text)),
        write_file(proxy_env.directory / "c.toml", encode(toml)),
    )
    host = start_proxy(proxy_env, *files)
    process = get_process_info(host, "j")
    assert process["argv"] == get_process_info(host, "t")["argv"] == [UNICODE_TEXT]
    assert (process["env"]["A"], process["env"]["B"]) == (UNICODE_TEXT, "bare")


def test_comments_trailing_commas_and_unicode_spaces(proxy_env):
    server = json.dumps(make_server_entry(proxy_env, "http://x/*y*/"))[:-2]
    text = '/* a "quote */ {\n\u00a0\u00a0"mcpServers": { // it\'s\n'
    text += f'\u200b" s ": {server}, /**/ ],}},\n// "t": {{}}\n}},}}'
    assert get_process_info(start_proxy(proxy_env, write_file(proxy_env.directory / "c.jsonc", text)))["argv"] == [
        "http://x/*y*/"
    ]


def test_cp1252_is_rejected_only_in_values(proxy_env):
    servers = {
        "good": make_server_entry(proxy_env),
        "argument": make_server_entry(proxy_env, "café"),
        "file": make_server_entry(proxy_env, envFile=".env"),
    }
    servers["words"] = make_server_entry(proxy_env, toolOverrides={"run": {"description": "café"}})
    write_file(proxy_env.directory / ".env", "A=café".encode("cp1252"))
    text = "// café\n" + json.dumps({"mcpServers": servers}, ensure_ascii=False)
    rows = run_check(proxy_env, write_file(proxy_env.directory / "c.json", text.encode("cp1252")))
    assert rows.pop("good")["state"] == "ok"
    assert [name for name, row in rows.items() if "UTF-8" not in row.get("error", "")] == []


INVALID_FILES = {
    "missing comma": ("c.json", '{ // é\r\n  /* a\r\n b */ "a": 1\r\n  "b": 2}', ["c.json:4:3"]),
    "truncated": ("c.json", '{"mcpServers": {\n"a": {', ["c.json:2:"]),
    "open comment": ("c.json", '{"mcpServers": {} /* \n}', ["c.json:1:"]),
    "curly quotes": ("c.json", "{“mcpServers”: {}}", ["c.json:1:2", "straight"]),
    "backslashes": ("c.json", r'{"mcpServers": {"a": {"command": "C:\Users\me\a.exe"}}}', ["c.json:1:", r"\\"]),
    "backslash at the end": ("c.json", '{"mcpServers": {"a": {"cwd": "D:\\"\n}}}', ["c.json:1:", r"\\"]),
    "empty": ("c.json", " \n", ["c.json", "empty"]),
    "a list": ("c.json", "[]", ["mcpServers"]),
    "servers in a list": ("c.json", '{"mcpServers": []}', ["mcpServers", "object"]),
    "projects of a wrong type": ("c.json", '{"projects": ["a"]}', ["mcpServers"]),
    "misspelt section": ("c.json", '{"mcpservers": {}}', ["mcpServers", "mcpservers"]),
    "two sections": ("c.json", '{"mcpServers": {}, "mcpServers": {}}', ["twice"]),
    "two nested sections": ("opencode.json", '{"mcp": {"servers": {"a": {}}, "servers": {}}}', ["twice"]),
    "two defaults": ("c.json", '{"defaults": {"readOnly": true}, "mcpServers": {}, "defaults": {}}', ["twice"]),
    "deep": ("c.json", "[" * 100_000, ["c.json"]),
    "binary": ("c.json", bytes(range(255)), ["c.json"]),
    "YAML": ("config.yaml", "extensions: {}", ["YAML", "JSON"]),
    "TOML": ("c.toml", "[mcp_servers.a]\ncommand = npx\n", ["c.toml", "line 2"]),
    "TOML backslashes": ("c.toml", '[mcp_servers.a]\ncommand = "C:\\Users\\a.exe"\n', ["line 2", r"\\"]),
}


@pytest.mark.parametrize(("name", "content", "expected"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_error_has_location_and_fix(proxy_env, name, content, expected):
    message = get_config_error(proxy_env, write_file(proxy_env.directory / name, content))
    assert [args for args in expected if args not in message] == [], message


def test_missing_file_and_directory_are_named(proxy_env):
    assert "nowhere.json" in get_config_error(proxy_env, "nowhere.json")
    assert str(proxy_env.home) in get_config_error(proxy_env, proxy_env.home)


def test_entry_errors_name_the_fix(proxy_env):
    good = json.dumps(make_server_entry(proxy_env))
    mistakes = {
        "twice": (f'{good}, "twice": {good}', "twice"),
        "key": (good[:-1] + ', "excludeTools": ["a"], "excludeTools": []}', "twice"),
        "words": ('{"command": "npx", "args": "-y server"}', "list"),
        "line": ('{"command": "npx -y server"}', '"args"'),
        "path": (r'{"command": "C:\tools\new.exe"}', r"\\"),
        "mixed": (good[:-2] + r', "C:\\Users\\me\notes"]}', r"\\"),
        "flag": (good[:-2] + r', "--root=C:\temp"]}', r"\\"),
    }
    members = ", ".join(f'"{name}": {text}' for name, (text, _) in mistakes.items())
    rows = run_check(
        proxy_env, write_file(proxy_env.directory / "c.json", f'{{"mcpServers": {{{members}, "good": {good}}}}}')
    )
    assert rows["good"]["state"] == "ok"
    assert [name for name, (_, fix) in mistakes.items() if fix not in rows[name].get("error", "")] == []


def test_file_without_servers_is_reported(proxy_env):
    completed = run_cli(
        proxy_env, "check", "--config", write_file(proxy_env.directory / ".cursor/mcp.json", {"mcpServers": {}})
    )
    assert "no servers" in (completed.stdout + completed.stderr).lower()


def test_env_file_syntax(proxy_env):
    lines = {
        "export A=1": "1",
        "  B = two words  ": "two words",
        "C=a#b # comment": "a#b",
        "D='$x \\n \"' # comment": '$x \\n "',
        'E="line\\none \\" #"': 'line\none " #',
        'F="-----BEGIN\nkey\n-----END"': "-----BEGIN\nkey\n-----END",
        "G=": "",
        "H= # comment": "",
        "I=a=b==": "a=b==",
        "J=C:\\new\\temp": "C:\\new\\temp",
        'K="C:\\new\\temp"': "C:\\new\\temp",
        "L=it's": "it's",
        "M=#fff": "#fff",
        "N=first\nN=last": "last",
    }
    write_file(proxy_env.directory / ".env", "\n\n# comment\n".join(lines))
    proxy_env.add_server("s", entry={"envFile": ".env"})
    env = get_process_info(start_proxy(proxy_env))["env"]
    assert dict(zip(lines, map(env.get, "ABCDEFGHIJKLMN"), strict=True)) == lines


def test_markdown_fence_is_reported(proxy_env):
    message = get_config_error(
        proxy_env, write_file(proxy_env.directory / "c.json", '```json\n{"mcpServers": {}}\n```\n')
    )
    assert ":1:1:" in message and "Markdown fence" in message


def test_toml_1_1_is_read_or_error_names_fix(proxy_env):
    text = '[mcp_servers.a]\nenv = {\n  A = "1",\n}\ncommand = "x"\nenabled = false\n'
    file = write_file(proxy_env.directory / "c.toml", text)
    if supports_toml_1_1(proxy_env):
        assert run_check(proxy_env, file)["a"]["state"] == "disabled"
    else:
        message = get_config_error(proxy_env, file)
        assert "line 2" in message and "one line" in message


@pytest.mark.parametrize(
    "text",
    [
        '"notes": {"command": "x"}',
        '  "notes": {\n    "command": "x"\n  },\n',
        '"mcpServers": {"notes": {"command": "x"}}',
    ],
    ids=["entry", "entry with comma", "section"],
)
def test_pasted_fragment_error_explains_fix(proxy_env, text):
    message = get_config_error(proxy_env, write_file(proxy_env.directory / "c.json", text))
    assert "fragment" in message and '{"mcpServers": {...}}' in message


@pytest.mark.parametrize(
    ("name", "section"), [("mcpServers", None), ("servers", None), ("pasted", "mcpServers")], ids=str
)
def test_nested_snippet_error_explains_fix(proxy_env, name, section):
    servers = {"notes": make_server_entry(proxy_env)}
    proxy_env.config["mcpServers"][name] = {section: servers} if section else servers
    completed = run_cli(proxy_env, "check", "--config", proxy_env.config_file)
    output = completed.stdout + completed.stderr
    assert completed.returncode and f'pasted under "{name}"' in output and 'under "mcpServers"' in output, output


@pytest.mark.parametrize("section, name", [("mcpServers", " s"), ("servers", "s")])
def test_repeated_name_fails_the_server(proxy_env, section, name):
    document = {"mcpServers": {"s": make_server_entry(proxy_env, readOnly=True), "t": make_server_entry(proxy_env)}}
    document.setdefault(section, {})[name] = make_server_entry(proxy_env)
    rows = run_check(proxy_env, write_file(proxy_env.directory / "c.json", document))
    assert "twice" in rows["s"].get("error", "") and rows["t"]["state"] == "ok"


def test_repeated_name_in_project_section_replaces_the_user_entry(proxy_env):
    project = {"mcpServers": {"s": make_server_entry(proxy_env)}}
    document = {"mcpServers": {"s": {"command": "made-up"}}, "projects": {proxy_env.directory.as_posix(): project}}
    assert run_check(proxy_env, write_file(proxy_env.home / ".claude.json", document))["s"]["state"] == "ok"
