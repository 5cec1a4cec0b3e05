"""Guards: rules that a call or a text must pass before the app gets it. See `docs/guards.md`.

`file` reads the rules, `fit` compares them with an app's tools, and `facts` reads the conversation.
`reviewer` puts a round to the guards that cover it: a `require` goes to `expressions`, an `ask` to
`judge`, and a `hook` to `hook`. What a stop does is the core's business, in `core/turn/review.py`.
"""
