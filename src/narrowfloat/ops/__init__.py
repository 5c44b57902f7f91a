"""The operations. They check their arguments once and hand plain buffers to a back end."""
