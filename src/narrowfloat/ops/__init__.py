"""The operations. Each module here with a public function sends a call to one of three places.

`eager` checks the arguments and runs a back end. `torch` serves calls that torch traces, transforms or differentiates,
and ends in `eager` too. `jax` serves those that JAX traces. None imports the public functions.
"""
