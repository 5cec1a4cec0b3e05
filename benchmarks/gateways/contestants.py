"""The gateways, and how each is started: one worker, on loopback, in a clean environment."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import orjson

from benchmarks.gateways import kernel
from benchmarks.gateways.checks import Failed
from benchmarks.gateways.workloads import MODEL

ROOT = Path(__file__).parents[2]
KEY = "sk-ant-dummy-" + "0123456789abcdefghi" * 5
NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
PEERS = ROOT / ".venv-bench"
LITELLM = PEERS / "bin/litellm"
NEMO = PEERS / "bin/nemo-relay"
LABELS = {
    "direct": "direct",
    "nginx": "nginx",
    "tuned": "relay",
    "tuned-orjson": "parsing relay",
    "nemo": "NeMo Relay",
    "litellm": "LiteLLM",
    "off": "think-proxy off",
    "on": "think-proxy on",
    "no-cache": "on, without cache",
    "content": "on, with log_content",
    "traces": "on, with traces",
}
#: think-proxy's flags, for each way that it is run.
_FLAGS = {
    "off": ["--think", "off"],
    "on": [],
    "no-cache": ["--no-cache"],
    "content": ["--log-content"],
    "traces": [],
}
#: The contestants that hide rounds, and so have a store to fill.
HIDING = ("on", "no-cache", "content", "traces")
#: Other people's gateways. Their wrong replies mark their figures, where ours end the run.
THIRD_PARTY = ("nginx", "nemo", "litellm")
#: The peers that write a reply anew, so that its content is checked and not its bytes.
REWRITING = ("nemo", "litellm")

_START_SECONDS = 90
#: LiteLLM is to fetch nothing and report nothing, and logs as its advice for production has it.
LITELLM_ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY": "False",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "LITELLM_MASTER_KEY": KEY,
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
#: NeMo Relay exports only through plugins, and a fresh HOME has none. These are in case it does.
_NEMO_ENVIRONMENT = {"OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
#: It reads this folder whatever its flags say, and a plugin there could send requests elsewhere.
_NEMO_SYSTEM_CONFIG = Path("/etc/nemo-relay")
#: Each defaults to a public service, so all are set though the benchmark calls only the first.
_NEMO_BASE_URLS = ("--anthropic-base-url", "--openai-base-url", "--chatgpt-codex-base-url")
_NGINX_CONFIG = """
daemon off; worker_processes 1; pid nginx.pid; error_log stderr;
events { worker_connections 4096; }
http {
  access_log off;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  client_max_body_size 128m; client_body_buffer_size 64k; keepalive_requests 1000000;
  upstream api { server %s; keepalive 64; keepalive_requests 1000000; }
  server {
    listen 127.0.0.1:%d backlog=4096;
    location / {
      proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_request_buffering off;
      proxy_buffer_size 64k; proxy_buffers 4 64k;
    }
  }
}
"""


@dataclass(frozen=True)
class Running:
    name: str
    url: str
    #: None for `direct`, which is the upstream itself.
    pid: int | None = None
    launched: float = 0

    def pids(self) -> list[int]:
        return kernel.tree(self.pid) if self.pid else []


def missing(name: str) -> str | None:
    if name == "nginx" and not NGINX:
        return "nginx is not installed"
    if name == "litellm" and not LITELLM.exists():
        return "LiteLLM is not installed: `make bench` puts it in .venv-bench"
    if name == "nemo" and not NEMO.exists():
        return "NeMo Relay is not installed: `make bench` puts it in .venv-bench"
    if name == "nemo" and _NEMO_SYSTEM_CONFIG.exists():
        return f"NeMo Relay would load {_NEMO_SYSTEM_CONFIG}, so move that folder away"
    return None


def _module(*words: object) -> list[object]:
    return [sys.executable, "-m", *words]


def _command(name: str, port: int, upstream: str, folder: Path) -> list[object]:
    match name:
        case "upstream":
            return _module("benchmarks.gateways.upstream", port)
        case "tuned" | "tuned-orjson":
            flags = ["--parse"] if name == "tuned-orjson" else []
            return _module("benchmarks.gateways.relay", port, upstream, *flags)
        case _ if name in _FLAGS:
            flags = [*_FLAGS[name], "--upstream", upstream, "--state-dir", str(folder / "state")]
            return _module("proxy", "serve", "--port", port, "--admin-port", 0, *flags)
        case "nginx":
            config = folder / "nginx.conf"
            config.write_text(_NGINX_CONFIG % (upstream.removeprefix("http://"), port))
            return [NGINX, "-p", folder, "-c", config, "-e", "stderr"]
        case "nemo":
            flags = [word for flag in _NEMO_BASE_URLS for word in (flag, upstream)]
            return [NEMO, "--bind", f"127.0.0.1:{port}", "--log-level", "error", *flags]
        case "litellm":
            model = {"model": f"anthropic/{MODEL}", "api_base": upstream, "api_key": KEY}
            settings = {
                "model_list": [{"model_name": MODEL, "litellm_params": model}],
                "litellm_settings": {"telemetry": False},
            }
            config = folder / "litellm.yaml"
            config.write_bytes(orjson.dumps(settings))
            flags = ["--host", "127.0.0.1", "--num_workers", "1"]
            return [LITELLM, "--config", config, "--port", port, *flags]
    raise KeyError(name)


@asynccontextmanager
async def started(name: str, upstream: str, scratch: Path) -> AsyncIterator[Running]:
    """A fresh process that accepts connections. Its files outlive it, in `scratch`."""
    if name == "direct":
        yield Running(name, upstream)
        return
    (folder := scratch / name).mkdir(exist_ok=True)
    environment = {"PATH": os.defpath, "HOME": str(folder), "LANG": "C.UTF-8"}
    peers = {"litellm": LITELLM_ENVIRONMENT, "nemo": _NEMO_ENVIRONMENT}
    environment |= peers.get(name, {"PYTHONPATH": str(ROOT)})
    if name == "traces":
        # The upstream stands in for a collector. Small batches are sent while the clock runs.
        environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = upstream
        environment["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] = "32"
    # Bound but not listening, this keeps the port from anyone but our own child.
    with socket.socket() as reserved, (folder / "output").open("w+b") as output:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        command = list(map(str, _command(name, port, upstream, folder)))
        launched = perf_counter()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while not _accepts(port):
                if process.poll() is not None or perf_counter() - launched > _START_SECONDS:
                    said = (folder / "output").read_bytes()[-2000:]
                    raise Failed(f"{name} did not start:\n{said.decode(errors='replace')}")
                await asyncio.sleep(0.003)
            yield Running(name, f"http://127.0.0.1:{port}", process.pid, launched)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
