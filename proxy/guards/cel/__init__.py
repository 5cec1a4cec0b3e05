"""CEL, the language of expressions.

The `cel-expr-python` library checks an expression, and supplies the functions on text, time and
numbers. The tree is walked here, because the library's own walk copies a fact at each use, stops
at a fixed 10,000 steps, adds money in binary, and has no place for a value that is not known.
"""
