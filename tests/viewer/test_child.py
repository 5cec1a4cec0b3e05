"""The process that answers the viewer."""

import json

from proxy.viewer import child
from proxy.viewer.access import own_token
from tests.log.sample import append, turn
from tests.support.chat import post
from tests.support.proxies import served

PRICES = (("scripted", {"input": 3, "output": 15}),)


def test_a_child_that_died_is_replaced_and_one_whose_parent_is_gone_ends(tmp_path):
    append(tmp_path, turn())
    reader, question = child._Child(tmp_path), ("overview", {}, PRICES)
    try:
        reader._start()
        reader._process.kill()
        assert reader.ask(question)[0] == 500
        assert json.loads(reader.ask(question)[1])["total"]["dollars_unknown"] == 0
        reader._pipe.close()
        assert reader._process.wait(20) == 0
    finally:
        reader.stop()


async def test_a_new_price_shows_with_no_request_to_the_proxy(upstream, tmp_path):
    file, state_dir = tmp_path / "config.toml", tmp_path / "state"
    file.write_text("log_content = false")
    append(state_dir, turn())
    async with served(upstream.url, state_dir, "--config", file, "--admin-port", "0") as proxy:
        file.write_text("[prices.scripted]\ninput = 3\noutput = 15")
        token = {"Authorization": f"Bearer {own_token(state_dir)}"}
        answer = await post(proxy.admin_url, None, token, "/api/overview", "GET")
    assert json.loads(answer.data)["total"]["dollars"] > 0
