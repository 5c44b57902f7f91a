"""JSON files, locks and atomic writes."""
