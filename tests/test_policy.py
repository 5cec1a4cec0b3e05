import re

import pytest

from proxy.config.policies import Policies, read
from proxy.errors import UserError

SAMPLE = (
    '+++\nsummary = "Café"\nnative = """\nCheck.\nTwice."""\n+++\nUse the think tool.\n\nOften.\n'
)


@pytest.mark.parametrize("name", ["general", "airline", "retail", "coding"])
def test_a_bundled_policy_has_a_native_form_that_asks_for_no_written_reasoning(name):
    policy = Policies(None).get(name)
    assert "`think`" in policy.prompt and policy.summary
    assert len(policy.native) > 200
    assert not re.search(r"(?i)\bthink|\bthought|scratch|write (out|down)|reasoning", policy.native)


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.encode("cp1252"),
        SAMPLE.replace("\n", "\r\n").encode(),
        ("\n\n" + SAMPLE.replace("+++", "+++ ").replace("summary", "Summary") + "\n\n").encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    (path := tmp_path / "a.md").write_bytes(saved)
    policy = read(path)
    assert (policy.summary, policy.native) == ("Café", "Check.\nTwice.")
    assert policy.prompt == "Use the think tool.\n\nOften."


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (" \n", "the policy is empty"),
        ("+++\nsummary = 'a'\nRule.", "Close it with a line of +++"),
        ("\n+++\n\nsummary = a\n+++\nRule.", "line 4"),
        ("+++\nnative = 1\n+++\nRule.", "native: 1 is not valid. Use some text in quotes"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(tmp_path, source, said):
    (path := tmp_path / "a.md").write_text(source)
    with pytest.raises(UserError, match=f"a.md: .*{re.escape(said)}"):
        read(path)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ('---\ncheck_before = ["cancel_*"]\n---\nRule.', "check_before does nothing"),
        ("---\ncheck-before:\n  - cancel_*\n---\nRule.", "check_before does nothing"),
        ('---\n{"check_before": ["cancel_*"]}\n---\nRule.', "check_before does nothing"),
        ('# Title\n\n+++\ncheck_before = ["cancel_*"]\n+++\nRule.', "check_before does nothing"),
        ('+++\n+++\ncheck_before = "a"\nRule.', "check_before does nothing"),
        ('Rule.\n+++ native +++\ncheck_before = "a"', "check_before does nothing"),
        ("---\ntitle: Ours\ndescription: Think.\n---\nRule.", "title does nothing"),
        ('\n---\n\n# Ours\ncheck_befor = ["a"]\n---\nRule.', "check_befor does nothing"),
        ("# Title\n---\ntitle: Ours\nsummary: Think.\n---\nRule.", "summary does nothing"),
        ("Rule.\n\n---\nSummary: check before you act.\n\nMore.", None),
        ("---\nImportant: check before you act.\nMore.", None),
        ('# Title\n+++\nnative = "Check."\n+++\nRule.', "native does nothing"),
        ('+++\ncheck_before = ["book", "cancel_.*"]\n+++\nRule.', "'cancel_.*'"),
        ('+++\ncheck_before = "^(cancel|book)$"\n+++\nRule.', "regular expression"),
        ('+++\ncheck_before = "{cancel_*}"\n+++\nRule.', "regular expression"),
        ('+++\ncheck_before = "[^g]*"\n+++\nRule.', "regular expression"),
        ('+++\ncheck_before = ["cancel_*", "[!g]?t-*", "shop.refund"]\n+++\nRule.', None),
        ("Summary: be careful.\n\n---\n\nSummary: check before you act.\n\n---\nMore.", None),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, source, said):
    (path := tmp_path / "a.md").write_text(source)
    if said is None:
        assert source.endswith(read(path).prompt)
        return
    with pytest.raises(UserError, match=f"a.md: .*{re.escape(said)}"):
        read(path)


async def test_a_running_proxy_keeps_the_version_whose_settings_work(start, tmp_path):
    (tmp_path / "a.md").write_text('+++\ncheck_before = "cancel_*"\n+++\nRule.')
    proxy = await start(policies=tmp_path)
    (tmp_path / "a.md").write_text('---\ncheck_before = "cancel_*"\n---\nAnother rule.')
    assert proxy.inside.services.settings.policies.get("a").check_before == ("cancel_*",)
    assert "does nothing" in proxy.reports[0]
