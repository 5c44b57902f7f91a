"""Descriptions of dtypes, schemes, layouts and hardware. Nothing here touches a tensor."""
