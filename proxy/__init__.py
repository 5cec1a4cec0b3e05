"""think-proxy: a `think` tool for the model that the caller's app never sees.

`docs/architecture.md` is the map of this package, and `engine/run.py` is the place to start
reading. There is no public Python API.
"""
