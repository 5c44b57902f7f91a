"""Each folder connects packed modules to one library."""
