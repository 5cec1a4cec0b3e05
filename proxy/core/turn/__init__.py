"""One turn: the rounds go in; the reply, the thoughts and the next step come out."""
