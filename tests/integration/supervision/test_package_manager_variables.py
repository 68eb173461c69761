"""Servers inherit package manager and opt-out settings, unless a variable holds a credential."""

import json
import zipfile

import pytest
from support import SCRIPTED, toolchains
from support.config_files import write_file
from support.messages import get_process_info
from support.processes import posix_only
from support.supervision import call_succeeds

MIRROR = "http://127.0.0.1:9"
SETTINGS = {
    "UV_OFFLINE": "1",
    "UV_DEFAULT_INDEX": f"{MIRROR}/simple",
    "UV_INDEX_URL": f"{MIRROR}/simple",
    "UV_CACHE_DIR": "uv-cache",
    "npm_config_offline": "true",
    "npm_config_cache": "npm-cache",
    "NPM_CONFIG_REGISTRY": f"{MIRROR}/npm/",
    "PIP_INDEX_URL": f"{MIRROR}/simple",
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": "wheels",
    "DO_NOT_TRACK": "1",
}
CREDENTIALS = {
    "PIP_INDEX_URL": "http://user:made-up-secret@127.0.0.1:9/simple",
    "UV_DEFAULT_INDEX": "http://made-up-secret@127.0.0.1:9/simple",
    "PIP_EXTRA_INDEX_URL": f"{MIRROR}/simple http://user:made-up-secret@127.0.0.1:9/private",
    "UV_INDEX": "private=http://user:made-up-secret@127.0.0.1:9/simple",
    "NPM_CONFIG_REGISTRY": f"{MIRROR}/npm/?token=made-up-secret",
    "UV_INDEX_PRIVATE_PASSWORD": "made-up-secret",
    "UV_PUBLISH_TOKEN": "made-up-secret",
    "npm_config__authToken": "made-up-secret",
    "npm_config__auth": "made-up-secret",
}
LAUNCHER_VARIABLES = {"pipx": "PIP_INDEX_URL", "uvx": "UV_DEFAULT_INDEX", "npx": "NPM_CONFIG_REGISTRY"}


def get_server_environment(proxy_env, **entry):
    """Return a server's environment with upper-case names, as Windows stores them."""
    proxy_env.add_server("s", entry=entry)
    return {name.upper(): value for name, value in get_process_info(proxy_env.start_host())["env"].items()}


def test_settings_are_inherited(proxy_env):
    proxy_env.env.update(SETTINGS)
    environment = get_server_environment(proxy_env)
    assert {name: environment.get(name.upper()) for name in SETTINGS} == SETTINGS


def test_credentials_are_withheld(proxy_env):
    proxy_env.env.update(CREDENTIALS, UV_OFFLINE="1")
    environment = get_server_environment(proxy_env)
    assert [name for name, value in environment.items() if "made-up-secret" in value] == []
    assert environment["UV_OFFLINE"] == "1"


@pytest.mark.parametrize(
    "entry", [{"inheritEnv": ["PIP_INDEX_URL"]}, {"inheritEnv": True}, {"env": {"PIP_INDEX_URL": "${PIP_INDEX_URL}"}}]
)
def test_credential_is_passed_on_request(proxy_env, entry):
    proxy_env.env["PIP_INDEX_URL"] = CREDENTIALS["PIP_INDEX_URL"]
    assert get_server_environment(proxy_env, **entry)["PIP_INDEX_URL"] == CREDENTIALS["PIP_INDEX_URL"]
    assert "PIP_INDEX_URL" not in proxy_env.run("check").stdout


def test_entry_overrides_or_removes_setting(proxy_env):
    proxy_env.env.update(UV_OFFLINE="1", PIP_NO_INDEX="1")
    environment = get_server_environment(proxy_env, env={"UV_OFFLINE": "0", "PIP_NO_INDEX": None})
    assert (environment["UV_OFFLINE"], environment.get("PIP_NO_INDEX")) == ("0", None)


def test_public_keys_are_inherited(proxy_env):
    proxy_env.env["COREPACK_INTEGRITY_KEYS"] = keys = '{"npm": [{"key": "made-up"}]}'
    assert get_server_environment(proxy_env).get("COREPACK_INTEGRITY_KEYS") == keys


def test_check_omits_withheld_variable_that_cannot_matter(proxy_env):
    proxy_env.env.update(CREDENTIALS)
    proxy_env.add_server("s")
    proxy_env.config["mcpServers"]["missing"] = {"command": str(proxy_env.directory / "uvx")}
    assert "is withheld" not in proxy_env.run("check").stdout


@posix_only
@pytest.mark.parametrize("start_steps", [[], [{"exit": 1}]], ids=["working", "failing"])
@pytest.mark.parametrize("launcher", LAUNCHER_VARIABLES)
def test_check_names_withheld_variable_without_value(proxy_env, launcher, start_steps):
    names = LAUNCHER_VARIABLES.values()
    proxy_env.env.update({name: CREDENTIALS[name] for name in names}, UV_OFFLINE="1")
    entry = proxy_env.add_server("s", start=start_steps).entry
    program = write_file(proxy_env.directory / launcher, '#!/bin/sh\nexec "$@"\n')
    program.chmod(0o755)
    entry.update(command=str(program), args=[entry["command"], *entry["args"]])
    text_output, json_output = proxy_env.run("check"), proxy_env.run("check", "--json")
    notes = " ".join(json.loads(json_output.stdout)["servers"][0].get("notes", []))
    for report in (text_output.stdout, notes):
        assert [name for name in names if name in report] == [LAUNCHER_VARIABLES[launcher]]
        assert "inheritEnv" in report
        assert "UV_OFFLINE" not in report
    assert "made-up-secret" not in text_output.stdout + text_output.stderr + json_output.stdout


@posix_only
@pytest.mark.slow
def test_uvx_installs_server_from_inherited_package_source(proxy_env):
    wheel_directory = proxy_env.directory / "wheels"
    wheel_directory.mkdir()
    with zipfile.ZipFile(wheel_directory / "fake_server-1-py3-none-any.whl", "w") as wheel:
        wheel.write(SCRIPTED, "fake_server.py")
        wheel.writestr("fake_server-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: fake-server\nVersion: 1\n")
        wheel.writestr("fake_server-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("fake_server-1.dist-info/RECORD", "")
    proxy_env.env.update(UV_FIND_LINKS=str(wheel_directory), UV_PYTHON=proxy_env.python[-1])
    uvx = toolchains.install_venv("uv").with_name("uvx")
    # --offline keeps uvx off the network even if mcproxy drops the variables.
    arguments = ["--offline", "--from", "fake-server", "python", "-m", "fake_server"]
    proxy_env.config["mcpServers"]["s"] = {"command": str(uvx), "args": arguments}
    assert call_succeeds(proxy_env.start_host(), "s")
