import re
from dataclasses import replace

import pytest

from proxy.config.policy_text import parse, write
from proxy.core.policy.prompt import Policy
from proxy.errors import UserError


def test_the_native_form_may_stand_in_the_body():
    in_front = parse("a", '+++\nnative = "Check."\n+++\nThink.')
    assert parse("a", "Think.\n\n+++ native +++\nCheck.\n") == in_front
    assert parse("a", "+++\n+++\nThink.\n +++Native+++ \n\nCheck.") == in_front
    assert parse("a", "Think.\n+++\xa0native\xa0+++\nCheck.") == in_front


@pytest.mark.parametrize(
    ("written", "globs"),
    [
        ('check_before = ["cancel_*", " book "]', ("cancel_*", "book")),
        ('Check-Before = "cancel_*"', ("cancel_*",)),
        ("check_before = []", ()),
    ],
)
def test_checkpoints_count_in_the_version_only_if_there_are_any(written, globs):
    policy = parse("a", f"+++\n{written}\n+++\nThink.")
    assert policy.check_before == globs
    assert (policy.version == parse("a", "Think.").version) == (not globs)


def test_ordinary_headings_and_comments_stay_in_the_prompt():
    prompt = "One.\n\n<!-- native -->\n## Native\n<!-- note: x -->\n+++\n+++ b/native\nTwo."
    assert parse("a", prompt) == Policy("a", prompt)


def test_an_unsent_comment_leaves_no_trace():
    source = (
        "<!-- unsent: top -->\nOne.\n\n<!--UNSENT:\n+++ native +++\n-->\n\n"
        "- a<!-- unsent: b -->\n<!-- unsent: c -->\n- d\n+++ native +++\n<!-- unsent: e -->\nN."
    )
    assert parse("a", source) == Policy("a", "One.\n\n- a\n- d", native="N.")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ('+++\ncheck_before = "a, b"\n+++\nX', "Use a list of tool names or globs"),
        ("+++\ncheck_before = [1]\n+++\nX", "Use a list of tool names or globs"),
        ('+++\ncheck_before = [""]\n+++\nX', "Use a list of tool names or globs"),
        ('+++\nnative = "a"\n+++\nX\n+++ native +++\nb', "given twice"),
        ("X\n+++ native +++\na\n+++ native +++\nb", "given twice"),
        ("+++ native +++\nb", "the policy is empty"),
        ("X <!-- unsent: oops", "Close it with -->"),
    ],
)
def test_a_mistake_names_the_fix(source, said):
    with pytest.raises(UserError, match=f"^a.md: .*{re.escape(said)}"):
        parse("a", source, "a.md")


@pytest.mark.parametrize("native", [None, "", "Check.\n+++\nTwice."])
@pytest.mark.parametrize("words", ["plain", 'a "b" \\n \'\'\' """', "é😀\x7f\x1b\n+++\nb = 1"])
def test_what_is_written_reads_back_the_same(words, native):
    policy = Policy("a", f"+++\n{words}", words, native, words, ('x"*', "y"))
    assert parse("a", write(policy, comment=words)) == policy


@pytest.mark.parametrize("extra", ["\n+++ native +++\nB", " <!-- unsent: b -->"])
def test_a_prompt_that_would_read_back_otherwise_is_not_written(extra):
    with pytest.raises(UserError, match="a prompt can't hold"):
        write(replace(Policy("a"), prompt="A" + extra))
