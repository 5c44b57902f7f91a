"""`python -m narrowfloat`."""

from narrowfloat.cli import main

main()
