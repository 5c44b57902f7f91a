"""Reads and writes recipe files, whose TOML keys are the keywords of `quantize_checkpoint`."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from narrowfloat.errors import InvalidValueError, suggest
from narrowfloat.version import __version__

TEXT_DIGEST = "calibration_text_sha256"
CHOSEN = "chosen"
"""The table in which an output records the schemes that `bits` chose. Reading ignores it."""

_STRING, _STRINGS, _INTEGER = ((str,), "a string"), ((list, str), "a list of strings"), ((int,), "an integer")
_TABLE = (dict,), 'a table with lines such as "mlp.down_proj" = "fp8_row"'
_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("scheme", "scale_rule", "dialect", "activations", "kv_cache"), _STRING),
    **dict.fromkeys(("include", "exclude", "loaders"), _STRINGS),
    **dict.fromkeys(("calibration_text", TEXT_DIGEST), _STRING),
    **dict.fromkeys(("calibration_tokens", "seed"), _INTEGER),
    **dict.fromkeys(("layers", CHOSEN), _TABLE),
    "calibrate": ((bool,), "true or false"),
    "bits": ((int, float), "a number"),
}


def read(operation: str, path: Path) -> dict[str, Any]:
    """Returns the file's settings with their types checked, and `calibration_text` resolved against its folder."""
    where = f"{operation}: the recipe {path}"
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidValueError(f"{where} cannot be read ({error.strerror})", "pass a TOML file") from None
    except UnicodeDecodeError:
        raise InvalidValueError(f"{where} is not UTF-8 text", "save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        remedy = "write lines such as scheme = 'nvfp4', with strings and patterns in quotes"
        raise InvalidValueError(f"{where} is not valid TOML: {error}", remedy) from None
    for key, value in settings.items():
        if key not in _KEYS:
            raise InvalidValueError(f"{where} has the unknown key {key!r}", suggest(key, _KEYS))
        types, expected = _KEYS[key]
        if type(value) not in types or (isinstance(value, list) and not all(isinstance(each, str) for each in value)):
            raise InvalidValueError(f"{where} has {key} = {value!r}", f"make it {expected}")
        for pattern, scheme in value.items() if isinstance(value, dict) else ():
            if pattern in _KEYS:
                raise InvalidValueError(f"{where} has {pattern} inside [{key}]", "move it above the first table")
            if not isinstance(scheme, str):
                raise InvalidValueError(
                    f"{where} has {pattern} = {scheme!r} in [{key}]",
                    'put the whole pattern and its scheme in quotes, as in "mlp.down_proj" = "fp8_row"',
                )
    settings.pop(CHOSEN, None)
    if "calibration_text" in settings:
        settings["calibration_text"] = path.parent / Path(settings["calibration_text"]).expanduser()
    return settings


def dumps(settings: Mapping[str, Any]) -> bytes:
    """Returns a file with the settings that are neither None nor empty."""
    import tomli_w  # only outputs that record a recipe need it

    given = {key: value for key, value in settings.items() if value not in (None, (), {})}
    usage = "Pass this file to --recipe" + ", and the text to --calibration-text" * ("calibration_text" in given)
    return f"# Written by narrowfloat {__version__}. {usage}.\n{tomli_w.dumps(given)}".encode()
