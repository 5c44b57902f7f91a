"""Our own dialect: each tensor's buffers as they are in memory, and their description in the file's metadata.

docs/files.md specifies it. The schema only ever grows.
"""
