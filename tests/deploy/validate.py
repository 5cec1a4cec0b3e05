"""Each file in deploy/ against its own validator and the proxy's settings: `make test-deploy`.

`make test` does not collect this file, because it needs the validators.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from proxy import config
from proxy.config.schema import TOP_KEYS
from proxy.core.wire import notes
from proxy.telemetry.metrics import Metrics
from tests.support.chat import Chat, post, request
from tests.support.proxies import ROOT, clean_environment, program, served
from tests.support.replies import error, reply, think

DEPLOY = ROOT / "deploy"
#: After `grace_seconds`, the proxy takes up to this long to end what still runs.
WIND_DOWN = 5
SECRETS = {"REDIS_PASSWORD": "dummy-password", "THINK_PROXY_ADMIN_TOKEN": "dummy-token"}


def run(*command, env=None, succeeds=True, **options):
    env = clean_environment(PYTHONPATH=os.environ.get("PYTHONPATH", "")) | (env or {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, **options)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def settings(environment):
    """The proxy's reading of these variables. It would pass over a misspelt one."""
    known = {f"THINK_PROXY_{key.upper()}" for key in [*TOP_KEYS, "config"]}
    assert {name for name in environment if name.startswith("THINK_PROXY_")} <= known
    return config.load({}, environment)


def spoilt(name, old, new, folder):
    text = (DEPLOY / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))
    return folder / name


def instructions(name):
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.removeprefix(name + " ") for line in lines if line.startswith(name + " ")]


def test_the_dockerfile_passes_its_linter(tmp_path):
    # The slow checks are those that would ask a registry about the base image.
    lint = program("tally"), "lint", "--no-config", "--slow-checks=off", "--fail-level=warning"
    run(*lint, "--context", ROOT, DEPLOY / "Dockerfile")
    run(*lint, spoilt("Dockerfile", "WORKDIR /src", "WORKDIRR /src", tmp_path), succeeds=False)
    assert instructions("USER") == ["10001:10001"]


async def test_the_dockerfile_s_install_steps_give_a_proxy_that_serves(upstream, tmp_path):
    source, prefix = tmp_path / "src", str(tmp_path / "opt")
    source.mkdir()
    allowed = (ROOT / ".dockerignore").read_text().splitlines()
    for *names, target in (line.split() for line in instructions("COPY") if "--from" not in line):
        for name in names:
            assert f"!{name}" in allowed
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, source / target
            )
    install = instructions("RUN")[0].replace("/opt/think-proxy", prefix)
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    # pip keeps this machine's settings, which say where packages come from.
    run("sh", "-c", install, cwd=source, env=os.environ | {"PATH": path, "PYTHONPATH": ""})
    shutil.rmtree(source)

    env = dict(pair.split("=", 1) for pair in shlex.split(instructions("ENV")[0]))
    assert settings(env).host == "0.0.0.0"
    env |= {"PATH": env["PATH"].replace("/opt/think-proxy", prefix).removesuffix(":$PATH")}
    env |= {"THINK_PROXY_HOST": "127.0.0.1"}
    command = json.loads(instructions("ENTRYPOINT")[0])
    probe = json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])
    assert instructions("CMD") == ['["serve"]']
    async with served(upstream.url, tmp_path / "state", env=env, command=command, cwd="/") as proxy:
        upstream.will(reply(think("a private note")), reply("Hello."))
        assert (await Chat(proxy.url).say("Hi"))["content"][0]["text"] == "Hello."
        assert proxy.thoughts() == ["a private note"]
        run(*probe, env=env | {"THINK_PROXY_PORT": proxy.url.rpartition(":")[2]})


@pytest.fixture
def compose():
    docker = shutil.which("docker")
    if docker and not subprocess.run([docker, "compose"], capture_output=True).returncode:
        return docker, "compose"
    return (program("docker-compose"),)


def test_the_compose_file_is_valid_and_needs_its_secrets(compose, tmp_path):
    command = *compose, "-f", DEPLOY / "compose.yaml", "config", "--format", "json"
    for missing in SECRETS:
        assert missing in run(*command, env=SECRETS | {missing: ""}, succeeds=False)
    wrong = spoilt("compose.yaml", "read_only", "readonly", tmp_path)
    run(*compose, "-f", wrong, "config", env=SECRETS, succeeds=False)

    services = json.loads(run(*command, env=SECRETS))["services"]
    replicas = [services["proxy-a"], services["proxy-b"]]
    assert replicas[0]["volumes"][0]["source"] != replicas[1]["volumes"][0]["source"]
    for replica in replicas:
        loaded = settings(replica["environment"])
        assert loaded.store == "redis://:dummy-password@redis:6379/0" and loaded.admin_token
        minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", replica["stop_grace_period"]).groups()
        assert 60 * int(minutes) + int(seconds) >= loaded.grace_seconds + WIND_DOWN
        assert {port["host_ip"] for port in replica["ports"]} == {"127.0.0.1"}
        published = replica["ports"][0]["published"]
        assert f"server 127.0.0.1:{published} " in (DEPLOY / "nginx.conf").read_text()


def test_the_manifests_fit_the_schemas_and_leave_time_to_drain(tmp_path):
    validate = program("kubernetes-validate"), "--strict"
    report = run(*validate, DEPLOY / "kubernetes.yaml")
    documents = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    assert report.count(" passed for ") == len(documents), report
    wrong = spoilt("kubernetes.yaml", "preStop:", "prestop:", tmp_path)
    run(*validate, wrong, succeeds=False)

    (file := tmp_path / "config.toml").write_text(documents[0]["data"]["config.toml"])
    pod = documents[1]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {each["name"]: each.get("value", f"redis://{each['name']}") for each in container["env"]}
    loaded = settings(env | {"THINK_PROXY_CONFIG": str(file)})
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause + loaded.grace_seconds + WIND_DOWN
    assert pod["enableServiceLinks"] is False and loaded.admin_token
    assert [port["containerPort"] for port in container["ports"]] == [
        loaded.port,
        loaded.admin_port,
    ]


def test_the_unit_is_valid_and_hardened(tmp_path):
    analyze, name = program("systemd-analyze"), "think-proxy.service"
    # `verify` wants the command to exist, and only warns about a setting that it does not know.
    unit = spoilt(name, "/opt/think-proxy/bin", os.path.dirname(sys.executable), tmp_path)
    assert name not in run(analyze, "verify", unit)
    run(analyze, "security", "--offline=true", "--threshold=20", DEPLOY / name)

    text = unit.read_text()
    loaded = settings(dict(re.findall(r"(?m)^Environment=(\w+)=(.*)", text)))
    assert int(re.search(r"TimeoutStopSec=(\d+)", text)[1]) >= loaded.grace_seconds + WIND_DOWN
    unit.write_text(text.replace("ProtectHome", "ProtectHouse"))
    assert name in run(analyze, "verify", unit)


def test_the_alerts_are_valid(tmp_path):
    check = program("promtool"), "check", "rules"
    run(*check, DEPLOY / "alerts.yaml")
    run(*check, spoilt("alerts.yaml", "increase(", "increas(", tmp_path), succeeds=False)


async def test_the_alerts_name_only_what_the_proxy_exports(start, upstream):
    proxy = await start(observer=(metrics := Metrics()))
    upstream.will(error(529))
    await post(proxy.url, request("Hi"))
    exported, rules = metrics.render().decode(), (DEPLOY / "alerts.yaml").read_text()
    assert set(re.findall(r"think_proxy_\w+", rules)) <= set(re.findall(r"\w+", exported))
    for kind in "|".join(re.findall(r'kind=~"(.*?)"', rules)).split("|"):
        assert f'kind="{kind}"' in exported
    for code in re.findall(r'code="(\w+)"', rules):
        assert any(str(note).startswith(f"{code}: ") for note in vars(notes).values())


UP = {'up{job="think-proxy"}': "1+0x60", 'think_proxy_turns_total{route="a"}': "0+1000x60"}
LATENCY = 'think_proxy_added_latency_seconds_bucket{le="%s"}'
GUARD = 'think_proxy_guard_%s_total{route="a",guard="g"}'
#: An hour of samples, one a minute, and the alert that then fires.
INCIDENTS = [
    ({'up{job="think-proxy"}': "1+0x50 0+0x10"}, "Down"),
    ({'up{job="think-proxy"}': "1+0x59 0"}, None),
    ({'think_proxy_errors_total{route="a",status="502"}': "0+60x60"}, "TurnsFailing"),
    ({'think_proxy_errors_total{route="a",status="502"}': "0+40x60"}, None),
    ({'think_proxy_errors_total{route="a",status="499"}': "0+500x60"}, None),
    ({'think_proxy_faults_total{kind="store_write"}': "0+1x60"}, "StoreFailing"),
    ({'think_proxy_faults_total{kind="store_read"}': "0+0x56 1+0x3"}, None),
    ({'think_proxy_faults_total{kind="internal"}': "0+0x56 1+0x3"}, "Faults"),
    ({"think_proxy_log_lines_lost_total": "0+0x56 1+0x3"}, "LogLinesLost"),
    ({"think_proxy_log_lines_lost_total": "5+0x56 0+0x3"}, None),  # a restart
    ({'think_proxy_notes_total{route="a",code="rounds_lost"}': "0+20x60"}, "RoundsLost"),
    ({'think_proxy_notes_total{route="a",code="broken_edit"}': "0+1x60"}, "BrokenEdit"),
    ({GUARD % "checks": "0+10x60", GUARD % "undecided": "0+9x60"}, "GuardUndecided"),
    ({GUARD % "checks": "0+10x60", GUARD % "undecided": "0+1x60"}, None),
    ({LATENCY % 1: "0+90x60", LATENCY % 5: "0+99x60", LATENCY % "+Inf": "0+99x60"}, "Slow"),
    ({LATENCY % 1: "0+99x60", LATENCY % 5: "0+99x60", LATENCY % "+Inf": "0+99x60"}, None),
]


@pytest.mark.parametrize(("series", "alert"), INCIDENTS)
def test_each_incident_fires_its_alert_and_no_other(tmp_path, series, alert):
    firing = [{"labels": f'{{alertname="ThinkProxy{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    case = {
        "interval": "1m",
        "input_series": [{"series": k, "values": v} for k, v in (UP | series).items()],
        "promql_expr_test": [{"expr": query, "eval_time": "60m", "exp_samples": firing}],
    }
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [case]}))
    run(program("promtool"), "test", "rules", file)
