"""A host function's trace, and the launch plan that is made from it."""
