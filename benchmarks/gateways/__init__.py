"""What a request costs in think-proxy and in other gateways. docs/performance.md has the method.

`contestants` starts the gateways and `upstream` answers them. `workloads` and `history` say what
is sent, `caller` sends it and `checks` judges the replies. `measure` takes the figures, with
`kernel` for CPU and memory, and `targets` and `report` turn them into tables.
"""
