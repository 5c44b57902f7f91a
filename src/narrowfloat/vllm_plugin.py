"""The entry point that every vLLM process loads. It registers a name, and imports the rest only if that is used."""

from typing import Any

from narrowfloat.errors import UnavailableError

NAME = "narrowfloat"
VLLM_RELEASE = "0.36"  # the plug-in extends classes that change from one release to the next


def register() -> None:
    """Adds `--quantization narrowfloat` to vLLM."""
    try:
        from vllm.model_executor.layers import quantization

        base, add, names = (
            quantization.QuantizationConfig,
            quantization.register_quantization_config,
            quantization.QUANTIZATION_METHODS,
        )
    except (ImportError, AttributeError):  # a vLLM that takes no such plug-in must still start
        return

    class LazyConfig(base):  # type: ignore[misc, valid-type]
        """vLLM consults every registered class about every quantized checkpoint, so this one stands in for ours."""

        def __new__(cls) -> Any:
            check_version()
            from narrowfloat.torch.integrations.vllm.config import NarrowfloatConfig

            return NarrowfloatConfig()

        @classmethod
        def from_config(cls, config: object) -> Any:
            return cls()

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(cls, config: object, user_quant: str | None, *_: Any, **__: Any) -> str | None:
            if user_quant != NAME:
                return None
            check_version()
            return NAME

    if NAME not in names:
        add(NAME)(LazyConfig)


def check_version() -> None:
    from vllm import __version__ as version

    if not version.startswith(f"{VLLM_RELEASE}."):
        raise UnavailableError(
            f"--quantization {NAME} needs vLLM {VLLM_RELEASE}, not {version}",
            f"install it with `pip install 'vllm=={VLLM_RELEASE}.*'`",
        )
