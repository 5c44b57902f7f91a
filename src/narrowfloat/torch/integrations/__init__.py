"""One folder for each library that we work with."""
