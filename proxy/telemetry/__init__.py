"""Listeners other than the log: metrics, and messages for the operator."""
