"""File formats. A container knows names, dtypes, shapes and bytes, and nothing of what they mean."""
