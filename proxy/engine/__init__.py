"""One turn from start to end: prepare, run the rounds, store, and tell the listeners.

Start at `run.run_turn`. The engine knows no HTTP library and no cloud: `ports` says what it needs.
"""
