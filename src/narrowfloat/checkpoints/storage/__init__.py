"""JSON files, locks, and writes that appear whole or not at all."""
