"""Errors that repeat the request, and so the thoughts in it."""

import pytest

from proxy.core.wire.failures import Failure
from tests.support.replies import error

THOUGHT = "The fare is basic economy, so no change is allowed.\nShe has no insurance either."


def quotes(message, thought=THOUGHT):
    return Failure.from_status(400, error(400, message=message).body, None, 0).quotes([thought])


@pytest.mark.parametrize("part", [THOUGHT, THOUGHT[:45] + "..."], ids=["whole", "its start"])
def test_a_quoted_thought_is_noticed(part):
    assert quotes(f"bad input: {part}")


def test_an_error_that_only_shares_a_few_words_with_a_thought_is_left_alone():
    assert not quotes("prompt is too long", "Hm.\ntoo long\nI should be brief with this customer.")
