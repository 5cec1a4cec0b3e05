"""What the Messages API speaks: JSON, server-sent events, blocks, rounds, usage and errors."""
