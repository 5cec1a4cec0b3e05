"""Seeded random turns."""

from tests.support.replies import call, new_id, reply, text, think, thinking

WORDS = ["ok", "naïve", "日本", "\u2028", 'a "b"', "\\", "🙂", "x\ny", "\ud83d"]


def random_turn(rng, signed, words_from=WORDS):
    """The upstream's rounds, and what the user said first."""

    def words():
        return f"{rng.randrange(10**6)} " + " ".join(rng.choices(words_from, k=3)) + " ."

    def thought():
        return think(words(), new_id("toolu", rng))

    def opening(says):
        return [thinking(words())] * (signed and rng.random() < 0.7) + [text(words())] * says

    rounds = [
        opening(rng.random() < 0.4) + [thought() for _ in range(rng.choice([1, 1, 2]))]
        for _ in range(rng.choice([0, 1, 1, 2, 3]))
    ]
    calls = [
        call("lookup", new_id("toolu", rng), z=words(), a=rng.choice([1, 2**64 + 1, -(2**70), 0.5]))
        for _ in range(rng.choice([0, 0, 1, 2]))
    ]
    if calls:
        calls += [thought() for _ in range(rng.choice([0, 0, 1, 2]))]
        rng.shuffle(calls)
    rounds.append(opening(not calls or rng.random() < 0.5) + calls)
    return [reply(*blocks, extra={"id": new_id("msg", rng)}) for blocks in rounds], words()
