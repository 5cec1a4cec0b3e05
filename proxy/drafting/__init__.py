"""Having the user's own model write policies."""
