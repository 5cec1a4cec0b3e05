"""The hint for a missing extra is a command that works for this way of installing."""

import pytest

from proxy import extras

GEPA = "'gepa>=0.1.4'"


@pytest.fixture(autouse=True)
def prefix(tmp_path, monkeypatch):
    (prefix := tmp_path / "think-proxy").mkdir()
    monkeypatch.setattr(extras.sys, "prefix", str(prefix))
    monkeypatch.setattr(extras.sys, "executable", "/my env/python")
    return prefix


def test_in_a_virtual_environment_it_names_that_python():
    assert extras.hint("tune") == f"Run: '/my env/python' -m pip install {GEPA}"


def test_under_pipx(prefix):
    (prefix / "pipx_metadata.json").touch()
    assert extras.hint("tune") == f"Run: pipx inject think-proxy {GEPA}"


def test_without_pip(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert extras.hint("tune") == f"Run: uv pip install --python '/my env/python' {GEPA}"


def test_in_the_image(monkeypatch):
    monkeypatch.setenv("IN_THINK_PROXY_IMAGE", "1")
    assert "otel among its EXTRAS" in extras.hint("otel")


def test_no_command_is_offered_where_cel_has_no_wheel(monkeypatch):
    assert extras.hint("guards").endswith("install 'cel-expr-python>=0.1.4'")
    monkeypatch.setattr(extras.sysconfig, "get_config_var", lambda _: 1)
    assert "no build for this Python" in extras.hint("guards")
