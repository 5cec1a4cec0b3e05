"""What the log says about a route's `split`.

`outcomes` says which outcome holds for whom, and `conversations` adds each one's arm and figures.
`evidence` has the statistics, and `report` puts them together.
"""
