"""The module of each fake PyPI package. Every tool reports how this process was launched."""

import gc
import importlib.metadata
import importlib.util
import json
import os
import sys

GC_ENABLED_DURING_IMPORT = gc.isenabled()
if "--gc-threshold" in sys.argv:
    gc.set_threshold(int(sys.argv[-1]))


def get_process_info(program):
    package = __name__.replace("_", "-")
    return {
        "package": package,
        "version": importlib.metadata.version(package),
        "program": program,
        "argv": sys.argv[1:],
        "env": dict(os.environ),
        "library": importlib.metadata.version("fake-library"),
        "gc": [GC_ENABLED_DURING_IMPORT, gc.isenabled(), gc.get_threshold()[0], gc.get_freeze_count()],
        "modules": [name for name in ("fake_plugin", "behind_pth", "pytest") if importlib.util.find_spec(name)],
    }


def serve(program):
    server_info = {"name": program, "version": "1"}
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": server_info},
        "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("info", "drop")]},
        "tools/call": {"content": [{"type": "text", "text": json.dumps(get_process_info(program))}]},
    }
    for request in map(json.loads, sys.stdin):
        outcome = {"error": {"code": -32601, "message": "Not found"}}
        if request["method"] in results:
            outcome = {"result": results[request["method"]]}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)


def run_main():
    serve("main")


def run_other():
    serve("other")
