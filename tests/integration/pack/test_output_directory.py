"""`pack` never leaves a half-written directory, and replaces only a directory that it made."""

import functools
import json
import signal
import subprocess

import pytest
from integration.pack.helpers import (
    NPX_ENTRY,
    UVX_ENTRY,
    add_uv_to_path,
    get_launch_info,
    get_output_directory,
    load_packed_entries,
    make_entry,
    move_to_target,
    pack_successfully,
    read_files,
    run_pack,
)
from support import DEFAULT_TIMEOUT, wait_until
from support.config_files import write_file
from support.processes import posix_only, wait_for_exit

pytestmark = pytest.mark.usefixtures("mirror")

LOCAL_ENTRY = {"command": "made-up-program"}


def list_output_paths(proxy_env):
    """Return the output directory and its siblings, which would include a temporary directory."""
    return list(get_output_directory(proxy_env).parent.iterdir())


@pytest.mark.parametrize(
    "command_line, expected",
    [
        ("npx -y fake-absent", "E404"),
        ("npx -y fake-server@9", "ETARGET"),
        ("npx -y fake-without-program", "fake-without-program"),
        ("npx -y fake\0server", "null"),
        ("npx -y fake-server --crash", "crashed on request"),
        pytest.param("pipx run fake-absent", "No matching distribution", marks=pytest.mark.slow),
        pytest.param("uvx fake-absent", "No solution found", marks=pytest.mark.slow),
        pytest.param("uvx --from fake-server absent-program", "absent-program", marks=pytest.mark.slow),
    ],
)
def test_failure_names_the_server_and_leaves_nothing(proxy_env, command_line, expected):
    if command_line.startswith("uvx"):
        add_uv_to_path(proxy_env)
    completed = run_pack(proxy_env, faulty=make_entry(command_line))
    output = completed.stdout + completed.stderr
    assert completed.returncode == 1 and "faulty" in output and expected in output
    assert list_output_paths(proxy_env) == []


def test_no_check_packs_a_server_that_cannot_start_here(proxy_env):
    pack_successfully(proxy_env, "--no-check", s=make_entry("npx -y fake-server --crash"))
    assert load_packed_entries(proxy_env)["s"]["command"] == "node"


def test_missing_npm_is_named(proxy_env):
    proxy_env.env["PATH"] = str(proxy_env.home)
    completed = run_pack(proxy_env, s=NPX_ENTRY)
    assert completed.returncode == 1 and "npm" in completed.stderr
    assert list_output_paths(proxy_env) == []


def test_invalid_entry_fails(proxy_env):
    completed = run_pack(proxy_env, s={**NPX_ENTRY, "excludeTool": ["drop"]})
    assert completed.returncode != 0 and "excludeTools" in completed.stderr
    assert list_output_paths(proxy_env) == []


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_interrupt_stops_npm_and_leaves_nothing(proxy_env, signal_name):
    pid_file = proxy_env.directory / "npm.pid"
    # The output overfills the pipe, so the pid is written only once `pack` is waiting for npm.
    script = f"#!/bin/sh\nhead -c 2000000 /dev/zero\necho $$ > '{pid_file}'\nexec sleep 60\n"
    write_file(proxy_env.directory / "bin/npm", script).chmod(0o755)
    proxy_env.env["PATH"] = f"{proxy_env.directory / 'bin'}:{proxy_env.env['PATH']}"
    proxy_env.config["mcpServers"]["s"] = NPX_ENTRY
    get_output_directory(proxy_env).parent.mkdir()
    command = proxy_env.build_command("pack", get_output_directory(proxy_env))
    reset_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    options = {"env": proxy_env.env, "stderr": subprocess.PIPE, "text": True, "preexec_fn": reset_sigint}
    with subprocess.Popen(command, **options) as process:
        npm_pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
        process.send_signal(signal.Signals[signal_name])
        _, stderr = process.communicate(timeout=DEFAULT_TIMEOUT)
    assert process.returncode != 0 and "Traceback" not in stderr
    wait_for_exit([npm_pid])
    assert list_output_paths(proxy_env) == []


@pytest.mark.parametrize("file_name", ["notes.txt", "manifest.json"])
def test_foreign_directory_is_refused(proxy_env, file_name):
    directory = get_output_directory(proxy_env)
    write_file(directory / file_name, b'{"name": "an extension", "files": {}}')
    original_files = read_files(directory)
    completed = run_pack(proxy_env, s=LOCAL_ENTRY)
    assert completed.returncode != 0 and str(directory) in completed.stderr
    assert read_files(directory) == original_files


@pytest.mark.parametrize(
    "key, value",
    [
        *((key, value) for key in ("platform", "runtimes", "files", "links", "directories") for value in (None, 1)),
        ("runtimes", ["node"]),
        ("runtimes", [{"name": "Node", "command": "node"}]),
        ("runtimes", [{"name": "Node", "command": "node", "required": 18}]),
        ("files", ["mcproxy.py"]),
        ("files", {"a\0b": ""}),
        ("files", {"\ud800": ""}),
        ("links", [[]]),
    ],
    ids=ascii,
)
def test_invalid_manifest_key_is_named(proxy_env, key, value):
    """A `value` of None omits the key."""
    manifest = {
        "generator": "mcproxy pack",
        "platform": {},
        "runtimes": [],
        "files": {},
        "links": [],
        "directories": [],
    }
    manifest[key] = value
    if value is None:
        del manifest[key]
    directory = get_output_directory(proxy_env)
    write_file(directory / "manifest.json", json.dumps(manifest))
    config_path = write_file(directory / "config.json", {"mcpServers": {}})
    original_files = read_files(directory)
    for completed in run_pack(proxy_env, s=LOCAL_ENTRY), proxy_env.run("check", "--config", config_path):
        output = completed.stdout + completed.stderr
        assert completed.returncode != 0 and f'manifest.json is damaged: "{key}"' in output
    assert read_files(directory) == original_files


def test_regular_file_is_refused(proxy_env):
    path = write_file(get_output_directory(proxy_env), "text")
    assert run_pack(proxy_env, s=LOCAL_ENTRY).returncode != 0 and path.read_text() == "text"


def test_empty_directory_is_used(proxy_env):
    get_output_directory(proxy_env).mkdir(parents=True)
    pack_successfully(proxy_env, s=LOCAL_ENTRY)
    assert list(load_packed_entries(proxy_env)) == ["s"]


@pytest.mark.slow
def test_second_run_updates_the_directory(proxy_env):
    pack_successfully(proxy_env, s=make_entry("npx fake-server@1"), removed=UVX_ENTRY)
    del proxy_env.config["mcpServers"]["removed"]
    pack_successfully(proxy_env, s=NPX_ENTRY)
    assert list_output_paths(proxy_env) == [get_output_directory(proxy_env)]
    target = move_to_target(proxy_env)
    assert not list(target.bundle.rglob("fake_server.py")) and target.run("check").returncode == 0
    assert get_launch_info(target.start_host(), "s")["version"] == "2.0.0"


def test_second_run_keeps_files_that_it_did_not_write(proxy_env):
    """A server may keep its data under `${configDir}`."""
    pack_successfully(proxy_env, s=LOCAL_ENTRY)
    path = write_file(get_output_directory(proxy_env) / "data/memory.jsonl", "user data")
    run_pack(proxy_env, added=LOCAL_ENTRY)
    assert path.read_text() == "user data"


@posix_only
def test_second_run_keeps_added_symlinks_and_directories(proxy_env):
    pack_successfully(proxy_env, s=LOCAL_ENTRY)
    directory = get_output_directory(proxy_env)
    link_targets = {"file_link": "config.json", "directory_link": str(proxy_env.home), "data/dangling_link": "absent"}
    (directory / "data/empty").mkdir(parents=True)
    (directory / "private").mkdir(mode=0o700)
    for name, link_target in link_targets.items():
        (directory / name).symlink_to(link_target)
    pack_successfully(proxy_env)
    assert {name: str((directory / name).readlink()) for name in link_targets} == link_targets
    assert (directory / "data/empty").is_dir() and (directory / "private").stat().st_mode & 0o777 == 0o700


def test_second_run_keeps_each_edited_config(proxy_env):
    directory = get_output_directory(proxy_env)
    pack_successfully(proxy_env, s=LOCAL_ENTRY)
    for backup_name in "config.json.old", "config.json.old.old":
        write_file(directory / "config.json", f"saved as {backup_name}")
        assert backup_name in pack_successfully(proxy_env)
    assert all(path.read_text() == f"saved as {path.name}" for path in directory.glob("*.old"))


@pytest.mark.slow
def test_second_run_tells_added_paths_from_its_own(proxy_env):
    pack_successfully(proxy_env, "--no-check", removed=NPX_ENTRY)
    servers_directory = get_output_directory(proxy_env) / "servers"
    write_file(servers_directory / "s/run.py", "in conflict")
    write_file(servers_directory / "s/notes.txt", "added")
    del proxy_env.config["mcpServers"]["removed"]
    assert "servers/s/run.py.old" in pack_successfully(proxy_env, s=UVX_ENTRY)
    assert [path.name for path in servers_directory.iterdir()] == ["s"]
    assert (servers_directory / "s/run.py.old").read_text() == "in conflict"
    assert (servers_directory / "s/notes.txt").read_text() == "added"


@pytest.mark.slow
def test_second_run_keeps_data_that_the_trial_start_also_writes(proxy_env):
    pack_successfully(proxy_env, s=make_entry("npx fake-server --write ${configDir}/data.txt"))
    path = write_file(get_output_directory(proxy_env) / "data.txt", "user data")
    pack_successfully(proxy_env)
    assert path.read_text() == "user data"


def test_failed_update_keeps_the_previous_directory(proxy_env):
    pack_successfully(proxy_env, s=LOCAL_ENTRY)
    original_files = read_files(get_output_directory(proxy_env).parent)
    assert run_pack(proxy_env, faulty=make_entry("npx fake-absent")).returncode == 1
    assert read_files(get_output_directory(proxy_env).parent) == original_files
