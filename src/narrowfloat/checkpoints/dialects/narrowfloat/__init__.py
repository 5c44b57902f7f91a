"""Our own dialect: each tensor's buffers as they are in memory, and a description of them in the file's metadata.

The manual specifies it, and its schema may only be extended.
"""
