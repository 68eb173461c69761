"""Unsupported interpreters exit with one line, and importing the module has no side effects."""

import ast

import pytest
from support import PROXY, ROOT, toolchains

import mcproxy

IMPORT_PROBE = """
import gc, signal, sys, threading

def get_state():
    hooks = sys.excepthook, threading.excepthook, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    threads = threading.active_count(), threading.stack_size()
    return gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), hooks, threads, list(sys.path)

sys.path.append(sys.argv[1])
before = get_state()
import mcproxy
assert get_state() == before, (before, get_state())
assert None not in sys.modules.values()
import asyncio.sslproto
assert asyncio.sslproto.ssl is not None, "asyncio was imported without TLS support"
"""


def test_script_has_python_3_8_syntax():
    assert ast.parse(PROXY.read_bytes(), feature_version=(3, 8)).body


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.8", "3.9", "3.10"])
def test_old_python_exits_with_one_line(proxy_env, version):
    python = toolchains.install_python(version)
    for launch_args in [PROXY], [*mcproxy.LAUNCH_OPTIONS, "-c", mcproxy.BOOTSTRAP, PROXY]:
        completed = proxy_env.run_command([python, "-B", *launch_args, "check"])
        assert (completed.returncode, completed.stdout) == (1, "")
        [line] = completed.stderr.splitlines()
        assert f"Python {toolchains.MINIMUM_PYTHON}" in line and f"{version}." in line


def test_import_has_no_side_effects(proxy_env):
    completed = proxy_env.run_command([*proxy_env.python, "-I", "-W", "error", "-c", IMPORT_PROBE, ROOT])
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, "", "")
