"""The operations of the algebra, told as steps.

A narrator is named after its operation: it adds steps to a `Story`, and returns their result.
The numbers come from the functions that the algebra itself runs, and so do the refusals.
"""
