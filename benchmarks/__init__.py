"""Measurements of the proxy. None of this ships in the wheel."""
