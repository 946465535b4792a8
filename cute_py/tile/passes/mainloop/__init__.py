"""Keeping the tensor cores busy in a loop of products."""
