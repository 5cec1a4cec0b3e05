"""A simulated bill: conversations replayed through the proxy. See docs/cost.md."""
