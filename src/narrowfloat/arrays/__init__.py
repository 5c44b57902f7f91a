"""`Array` and `Quantized`, and how other frameworks' arrays come in and go out."""
