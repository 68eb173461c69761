"""Each way of writing a launcher's entry is installed from the user's mirror and runs without the launcher."""

import shlex

import pytest
from integration.pack.helpers import (
    add_uv_to_path,
    find_files_containing,
    get_launch_info,
    make_entry,
    move_to_target,
    pack_successfully,
)
from support.processes import get_output

pytestmark = pytest.mark.slow

SERVER_ARGS = ["-y", "--package", "two words", "--from=x", "--with", "北京"]  # flags that launchers have too
NPM_FORMS = {
    "npx fake-server": {"package": "fake-server", "version": "2.0.0", "library": "2.0.0"},
    "npx -y fake-server@latest": {"version": "2.0.0"},
    "npx --yes --quiet fake-server@1.0.0": {"version": "1.0.0", "library": "1.0.0"},
    "npx -y @example/scoped-server@^1": {"package": "@example/scoped-server", "version": "1.0.0"},
    "npx -y @example/two-programs": {"program": "main.js"},
    "npx -y --package @example/two-programs other": {"program": "other.js"},
    "npx -y --package=fake-server@1 -p @example/two-programs -- fake-server": {"version": "1.0.0"},
    "cmd /c npx -y fake-server": {"package": "fake-server"},
    "/opt/node/bin/npx -y fake-server": {"package": "fake-server"},
    "npx.cmd -y fake-server": {"package": "fake-server"},
    "bunx fake-server@1.0.0": {"version": "1.0.0"},
    "pnpm dlx @example/scoped-server": {"package": "@example/scoped-server"},
}
PYPI_FORMS = {
    "uvx fake-server": {"version": "2.0.0", "library": "2.0.0", "program": "main", "modules": ["behind_pth"]},
    "uvx fake-server@latest": {"version": "2.0.0"},
    "uvx --quiet fake-server@1.0.0": {"version": "1.0.0", "library": "1.0.0"},
    "uvx fake-server==1.0.0": {"version": "1.0.0"},
    "uvx --from 'fake-server<2' other": {"version": "1.0.0", "program": "other"},
    "uvx --from=fake-server[plugin]@latest fake-server": {"modules": ["fake_plugin", "behind_pth"]},
    "uvx --with fake-plugin --with fake-library==1.0.0 fake-server": {
        "version": "1.0.0",
        "modules": ["fake_plugin", "behind_pth"],
    },
    "uv tool run fake-server": {"program": "main"},
    "cmd.exe /C uvx fake-server": {"program": "main"},
    "pipx run fake-server": {"program": "main"},
    "pipx run --spec fake-server==1.0.0 other": {"version": "1.0.0", "program": "other"},
}
PIP_FORMS = {form: expected for form, expected in PYPI_FORMS.items() if "--from" in form or "--with" in form}
FORMS_BY_INSTALLER = {"npm": NPM_FORMS, "uv": PYPI_FORMS, "pip": PIP_FORMS}


@pytest.mark.parametrize("installer", FORMS_BY_INSTALLER)
def test_forms_run_on_the_target(proxy_env, mirror, installer):
    forms = FORMS_BY_INSTALLER[installer]
    if installer == "uv":
        add_uv_to_path(proxy_env)
    keys = {"env": {"MODE": "fast"}, "excludeTools": ["drop"]}
    names = {form: f"s{index}" for index, form in enumerate(forms)}
    entries = {name: make_entry(f"{form} {shlex.join(SERVER_ARGS)}", **keys) for form, name in names.items()}
    pack_successfully(proxy_env, **entries)
    target = move_to_target(proxy_env)
    for path in proxy_env.directory, proxy_env.python[-1], target.python[-1]:
        assert find_files_containing(target.bundle, path) == []
    host = target.start_host()
    assert host.list_names() == [f"{name}__info" for name in names.values()]
    for form, expected in forms.items():
        info = get_launch_info(host, names[form])
        assert (info["argv"], info["env"]["MODE"]) == (SERVER_ARGS, "fast"), form
        assert {key: info[key] for key in expected} == expected, form


def test_python_server_keeps_its_garbage_collector_settings(proxy_env, mirror):
    pack_successfully(proxy_env, a=make_entry("uvx fake-server"), b=make_entry("uvx fake-server --gc-threshold 123"))
    target = move_to_target(proxy_env)
    default_threshold = int(get_output(*target.python, "-c", "import gc; print(gc.get_threshold()[0])"))
    host = target.start_host()
    assert get_launch_info(host, "a")["gc"] == [True, True, default_threshold, 0]
    assert get_launch_info(host, "b")["gc"] == [True, True, 123, 0]
