"""How a way of decoding turns a model down."""


class Declined(Exception):
    """A way of decoding cannot run this model, so the next one is tried. The message is a clause that says why."""
