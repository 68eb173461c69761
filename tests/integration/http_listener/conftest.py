import contextlib
import subprocess

import pytest
from integration.http_listener.listener import Listener


@pytest.fixture
def listen(proxy_env):
    """A function that starts a `Listener` on the config of `proxy_env`. Each is stopped after the test."""
    with contextlib.ExitStack() as listeners:
        yield lambda *flags, **options: listeners.enter_context(Listener(proxy_env, *flags, **options))


@pytest.fixture
def certificate(proxy_env):
    """A PEM file with a key and a self-signed certificate for 127.0.0.1."""
    pem = proxy_env.directory / "server.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
    command = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    pem.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return pem
