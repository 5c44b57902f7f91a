import pytest

import narrowfloat as nf
from narrowfloat.recipes import file

TEXT = 'scheme = "nvfp4"  # é\nbits = 6\ncalibration_text = "data/a.txt"\n\n[layers]\n"mlp.up_proj" = "none"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding, newline):
    (path := tmp_path / "recipe.toml").write_text(TEXT, encoding, newline=newline)
    assert file.read("test", path) == {
        "scheme": "nvfp4",
        "bits": 6,
        "calibration_text": tmp_path / "data" / "a.txt",
        "layers": {"mlp.up_proj": "none"},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'kv-cache = "fp8"', "unknown key 'kv-cache'; did you mean 'kv_cache'"),
        (b'bits = "5.5"', "bits = '5.5'; make it a number"),
        (b"seed = true", "make it an integer"),
        (b'calibrate = "no"', "make it true or false"),
        (b"exclude = [1]", "make it a list of strings"),
        (b'layers = ["a=b"]', "make it a table"),
        (b'[layers]\nmlp.up_proj = "mxfp6"', "put the whole pattern and its scheme in quotes"),
        (b'[layers]\nscheme = "mxfp6"', "move it above the first table"),
        (b"scheme = nvfp4", "not valid TOML.*line 1"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    (path := tmp_path / "recipe.toml").write_bytes(content)
    with pytest.raises(nf.InvalidValueError, match=message):
        file.read("test", path)
