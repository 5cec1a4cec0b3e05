"""The error for a person at the terminal. A caller of the API gets an `ApiError` instead."""


class UserError(Exception):
    """A mistake in a flag, a file or the machine's set-up. The message names the cause and fix."""
