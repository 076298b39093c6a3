"""A download that a proxy blocks is a one-line error."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.helpers import REPOSITORY_ROOT
from wastebench import WastebenchError


class ForbiddenProxyHandler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(403)


def call_hub_clients():
    """Run in a child process, since huggingface_hub reads its environment on import."""
    from wastebench import BackboneSpec, Checkpoint
    from wastebench.ingest.resolver import resolve_dataset
    from wastebench_plugins.backbones import checkpoints, hub

    checkpoint = Checkpoint("owner/model", "0" * 40, ("model.safetensors",))
    backbone = BackboneSpec(name="remote", description="", checkpoint=checkpoint, torch=print)
    for call in (
        lambda: checkpoints.locate_weights(backbone),
        lambda: hub._download_file("owner/model", "config.json", None),
        lambda: resolve_dataset("hf://owner/dataset"),
    ):
        with pytest.raises(WastebenchError) as raised:
            call()
        print(raised.value)


def test_a_proxy_403_is_a_one_line_error_in_each_hub_client(tmp_path):
    with HTTPServer(("127.0.0.1", 0), ForbiddenProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{proxy.server_port}"
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.lower().endswith("_proxy") or name.startswith("HF_"))
        }
        environment |= {"HTTPS_PROXY": f"http://{address}", "HF_ENDPOINT": f"https://{address}"}
        environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", f"from {__name__} import call_hub_clients; call_hub_clients()"]
        process = subprocess.run(
            command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True, check=False
        )
        proxy.shutdown()
    assert process.returncode == 0, process.stderr
    assert [("ProxyError" in line and "proxy" in line) for line in process.stdout.splitlines()] == [True] * 3
