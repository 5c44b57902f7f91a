"""The vLLM plug-in. Only `config.py`, `loader.py` and `methods.py` import vLLM."""
