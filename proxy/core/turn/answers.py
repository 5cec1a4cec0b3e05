"""What the proxy tells the model, as the result of a call that it answers itself."""

NOTED = "Noted."
ACT_NOW = "Noted. You have no thinking steps left in this turn: act or answer now."
CUT_SHORT = "That thought hit the token limit. Do not think further: act or answer now."
NOTHING_SEEN = "Noted. The user cannot see thoughts and has seen nothing yet: reply to them now."

#: For a call that a checkpoint held. It asks for no reasoning in writing, which newer models may
#: refuse to give.
HELD = (
    "Nothing was run: none of the calls in your last message has been carried out. Check this step "
    "against the rules and against what the user asked for. If it is right, make the calls again, "
    "and they will run. The user has not seen this message."
)
HELD_NOTHING_SEEN = f"{HELD} The user is still waiting: make the calls or reply to them now."
