"""What the proxy tells the model, as the result of a call that it answers itself."""

NOTED = "Noted."
ACT_NOW = "Noted. You have no thinking steps left in this turn: act or answer now."
CUT_SHORT = "That thought hit the token limit. Do not think further: act or answer now."
NOTHING_SEEN = "Noted. The user cannot see thoughts and has seen nothing yet: reply to them now."
