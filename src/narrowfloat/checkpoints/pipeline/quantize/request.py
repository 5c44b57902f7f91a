"""Merges the keywords of `quantize_checkpoint` with a recipe file, checks them, and records them for the output."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.loaders import parse_loaders
from narrowfloat.checkpoints.pipeline.calibration.interface import has_static_scale
from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice, option
from narrowfloat.formats.schemes import Scheme, fp8_tensor, parse_scheme
from narrowfloat.recipes import Recipe, default_scale_rule, file
from narrowfloat.recipes.recipe import NONE, is_none

DEFAULT_DIALECT = "compressed-tensors"
_OPERATION = "quantize"
_PLAIN_KEYS = frozenset({"scheme", "scale_rule", "include", "exclude", "dialect", "loaders"})


@dataclass(frozen=True)
class Request:
    """Everything that decides the output's contents, except the source and the device.

    Attributes:
        loaders: the loaders that the user named.
        calibrate: whether the weights are calibrated, because the user said so or another option implies it.
        is_recorded: whether the output gets a recipe file.
    """

    recipe: Recipe
    dialect: str
    loaders: tuple[str, ...]
    kv_cache: Scheme | None
    bits: float | None
    calibrate: bool
    text: Path | None
    text_digest: str | None
    tokens: int | None
    seed: int
    is_recorded: bool

    @property
    def runs_model(self) -> bool:
        return self.calibrate or self.kv_cache is not None

    def recipe_file(self, chosen: Mapping[str, Scheme]) -> bytes:
        """Returns a recipe that repeats this request. `chosen` has the weights that the budget moved."""
        recipe = self.recipe
        is_default_rule = recipe.scale_rule == default_scale_rule(_OPERATION, recipe.scheme)
        return file.dumps(
            {
                "scheme": recipe.scheme.name,
                "scale_rule": None if is_default_rule else recipe.scale_rule,
                "dialect": self.dialect,
                "loaders": self.loaders,
                "include": recipe.include,
                "exclude": recipe.exclude,
                "activations": recipe.activations and str(recipe.activations),
                "kv_cache": self.kv_cache and "fp8",
                "bits": self.bits,
                "calibrate": self.calibrate if self.calibrate or self.text else None,
                "calibration_text": self.text and self.text.name,
                file.TEXT_DIGEST: self.text_digest,
                "calibration_tokens": self.tokens,
                "seed": self.seed if self.runs_model else None,
                "layers": {pattern: str(scheme or NONE) for pattern, scheme in recipe.layers},
                file.CHOSEN: {name.removesuffix(".weight"): scheme.name for name, scheme in chosen.items()},
            }
        )


def parse_request(recipe_path: str | os.PathLike[str] | None, **keywords: Any) -> Request:
    """Returns the request. A keyword that is None or an empty tuple leaves the recipe file's setting as it is."""
    given = {key: value for key, value in keywords.items() if value is not None and value != ()}
    if not isinstance(given.get("layers", {}), Mapping):
        raise InvalidTypeError(
            f"{_OPERATION}: layers is {given['layers']!r}", "pass a mapping such as {'down_proj': 'fp8_row'}"
        )
    from_file = {} if recipe_path is None else file.read(_OPERATION, _path("recipe", recipe_path))
    settings = from_file | given
    if "scheme" not in settings:
        raise InvalidValueError(
            f"{_OPERATION}: no scheme is given", f"pass one such as {option('scheme', 'nvfp4')}, or a recipe with one"
        )
    recipe = Recipe.parse(
        _OPERATION,
        settings["scheme"],
        settings.get("scale_rule"),
        settings.get("include", ()),
        settings.get("exclude", ()),
        _activations(settings.get("activations")),
        layers=[*from_file.get("layers", {}).items(), *given.get("layers", {}).items()],
    )
    kv_cache, bits = _kv_cache(settings.get("kv_cache")), _bits(settings.get("bits"))
    calibrate = _calibrates(recipe, settings)
    text = digest = None
    tokens, seed = _integer(settings, "calibration_tokens", 1), _integer(settings, "seed", 0)
    if not (calibrate or kv_cache):
        if unused := next((key for key in ("calibration_text", "calibration_tokens", "seed") if key in given), None):
            raise InvalidValueError(
                f"{_OPERATION}: {option(unused, given[unused])} has no effect without calibration",
                f"pass {option('calibrate')}, or leave it out",
            )
        tokens = None
    elif "calibration_text" in settings:
        text = _path("calibration_text", settings["calibration_text"])
        digest = _digest(text, None if "calibration_text" in given else settings.get(file.TEXT_DIGEST))
    return Request(
        recipe,
        check_choice(_OPERATION, "dialect", settings.get("dialect", DEFAULT_DIALECT), DIALECTS),
        parse_loaders(_OPERATION, settings.get("loaders")),
        kv_cache,
        bits,
        calibrate,
        text,
        digest,
        tokens,
        seed or 0,
        recipe_path is not None or any(given[key] for key in given.keys() - _PLAIN_KEYS),
    )


def _calibrates(recipe: Recipe, settings: Mapping[str, Any]) -> bool:
    """Returns whether the weights are to be calibrated. Refuses a request that needs calibration but cannot have it."""
    schemes = [recipe.scheme, *(scheme for _, scheme in recipe.layers if scheme)]
    inputs = [found for found in map(recipe.activations_for, schemes) if isinstance(found, Scheme)]
    needs = [option("bits", settings["bits"])] if "bits" in settings else []
    needs += [f"the static scale of {each} activations" for each in inputs if has_static_scale(each)]
    calibrate = settings.get("calibrate", bool(needs) or "calibration_text" in settings)
    if not isinstance(calibrate, bool):
        raise InvalidTypeError(
            f"{_OPERATION}: calibrate is {calibrate!r}", "pass True or False, and any text as calibration_text"
        )
    if needs and not calibrate:
        raise InvalidValueError(
            f"{_OPERATION}: {needs[0]} needs calibration, which is turned off", f"pass {option('calibrate')}"
        )
    if calibrate and (signed := next((each for each in schemes if each.signed_scales), None)):
        raise InvalidValueError(
            f"{_OPERATION}: {signed} has a scale for each sign, and cannot be calibrated",
            "choose another scheme, such as nvfp4 or mxfp4, or round to nearest",
        )
    return calibrate


def _activations(value: object) -> Scheme | None:
    if is_none(value):
        return None
    scheme = parse_scheme(_OPERATION, value)
    if scheme.signed_scales or not (scheme.block[0] == 1 or scheme.block == (None, None)):
        raise InvalidValueError(
            f"{_OPERATION}: {scheme} is not a scheme for activations",
            "choose from nvfp4, mxfp4, mxfp8, fp8_row (a scale for each token), fp8_group and fp8_tensor",
        )
    return scheme


def _kv_cache(value: object) -> Scheme | None:
    if is_none(value):
        return None
    if str(value).lower() not in ("fp8", "fp8_e4m3", fp8_tensor.name):
        raise InvalidValueError(
            f"{_OPERATION}: the KV cache cannot be {value!r}",
            f"pass {option('kv_cache', 'fp8')}, which is E4M3 with a scale for each layer's keys and for its values",
        )
    return fp8_tensor


def _bits(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise InvalidValueError(f"{_OPERATION}: bits is {value!r}", "pass the average bits per weight, such as 5.5")
    return float(value)


def _integer(settings: Mapping[str, Any], key: str, minimum: int) -> int | None:
    if (value := settings.get(key)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) < 2**63:
        raise InvalidValueError(
            f"{_OPERATION}: {option(key, value)} cannot be used", f"pass an integer from {minimum} to 2**63 - 1"
        )
    return int(value)


def _path(key: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InvalidTypeError(f"{_OPERATION}: {key} is a {type(value).__name__}", "pass the path of a file")
    return Path(value).expanduser()


def _digest(text: Path, recorded: str | None) -> str:
    """Returns the text's SHA-256, after comparing it with the one that a recipe has `recorded`."""
    remedy = f"pass the right file with {option('calibration_text', 'FILE')}"
    try:
        if text.exists() and not text.is_file():  # a pipe could be read only once
            raise InvalidValueError(f"{_OPERATION}: the calibration text {text} is not a regular file", remedy)
        with text.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InvalidValueError(
            f"{_OPERATION}: the calibration text {text} cannot be read ({error.strerror})", remedy
        ) from None
    if recorded not in (None, digest):
        raise InvalidValueError(
            f"{_OPERATION}: {text} is not the text that the recipe records",
            f"{remedy}, or remove {file.TEXT_DIGEST} from the recipe",
        )
    return digest
