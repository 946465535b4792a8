"""The source rewriter, which turns control statements into calls of `dsl.control`."""
