"""The operations of the layout algebra."""
