"""The eager operations, which check their arguments once and pass plain buffers to a back end."""
