from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches_reference, assert_same_bits, assert_same_values, awkward, codes, values

import narrowfloat as nf

SHAPES = [(3, 64), (130, 200), (256, 512)]


def up(n, multiple):
    return -(-n // multiple) * multiple


def scatter(matrix, rows, columns, position):
    stored = np.zeros(rows * columns, np.uint8)
    stored[position(*np.indices(matrix.shape))] = matrix
    return stored.tobytes()


def cublas(scales):
    rows, columns = up(scales.shape[0], 128), up(scales.shape[1], 4)
    return scatter(
        scales,
        rows,
        columns,
        lambda r, c: ((r // 128) * (columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4,
    )


def aiter(scales):
    rows, columns = up(scales.shape[0], 256), up(scales.shape[1], 8)
    return scatter(
        scales,
        rows,
        columns,
        lambda r, c: r // 32 * 32 * columns + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16,
    )


def aiter_weights(data):
    rows, columns = up(data.shape[0], 16), up(data.shape[1], 32)
    return scatter(data, rows, columns, lambda r, c: r // 16 * 16 * columns + c // 16 * 256 + r % 16 * 16 + c % 16)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_stored_bytes_follow_the_index_formulas(backend, scheme, shape):
    x = backend.put(awkward(shape, finite=True))
    plain = nf.quantize(x, scheme)
    data, decoded = np.asarray(plain.elements.to("cpu").data), values(plain)
    for layout, scales, elements in (("cublas", cublas, np.ndarray.tobytes), ("aiter", aiter, aiter_weights)):
        for q in (nf.quantize(x, scheme, layout=layout), plain.with_layout(layout)):
            assert q.scales.tobytes() == scales(codes(plain.scales))
            assert q.elements.tobytes() == elements(data)
        assert_same_values(values(q), decoded)
        assert_same_bits(q.with_layout("plain"), plain)
        np.testing.assert_array_equal(codes(q.scales), codes(plain.scales))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_cublas_equals_torchao(shape):
    from torchao.prototype.mx_formats.utils import to_blocked

    plain = nf.quantize(awkward(shape), "mxfp8").to_torch()
    theirs = to_blocked(plain.scales.codes())
    assert plain.with_layout("cublas").scales.tobytes() == theirs.numpy().tobytes()
    wrapped = nf.Quantized(plain.elements, nf.Array.from_codes(theirs, "e8m0"), "mxfp8", layout="cublas")
    assert_same_values(values(wrapped), values(plain))


def test_padding_is_zero_on_dirty_memory(backend):
    x = backend.put(np.repeat(6 * 2.0 ** (np.arange(1, 7).reshape(3, 2) - 127), 32, 1))
    for _ in range(3):
        dirty = [backend.put(np.full(512, 0xFF, np.uint8)) for _ in range(8)]
        del dirty
        stored = np.frombuffer(nf.quantize(x, "mxfp4", layout="cublas").scales.tobytes(), np.uint8)
        assert (len(stored), np.flatnonzero(stored).tolist()) == (512, [0, 1, 16, 17, 32, 33])
        assert stored[stored > 0].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("layout", ["cublas", "aiter", "aiter_scales"])
def test_columns_are_laid_out_as_the_rows_of_the_transpose(layout):
    x = awkward((2, 70, 130), finite=True)
    rows = nf.quantize(x.swapaxes(1, 2), "mxfp4", layout=layout)
    for columns in (
        nf.quantize_both(x, "mxfp4", layout=layout)[1],
        nf.quantize(x, "mxfp4", axis=1).with_layout(layout),
    ):
        assert columns.scales.tobytes() == rows.scales.tobytes()
        assert_same_bits(columns.T, rows)
        assert_same_bits(columns[1].T, rows[1])


def test_a_square_block_repeats_its_scale_on_each_row():
    x, scheme = awkward((160, 64), finite=True), replace(nf.nvfp4, block=(16, 16))
    plain = nf.quantize(x, scheme)
    assert nf.quantize(x, scheme, layout="cublas").scales.tobytes() == cublas(codes(plain.scales).repeat(16, 0))


def test_given_scales_are_laid_out_too(fast):
    x = awkward((40, 64), finite=True)
    scales = nf.quantize(fast.put(x), "mxfp4", axis=0, scale_rule="ceil").scales.to("cpu")
    assert_matches_reference(fast, nf.quantize, x, "mxfp4", axis=0, scales=scales, layout="aiter")


def test_a_strided_view_of_shuffled_bytes_is_refused():
    q = nf.quantize(awkward((32, 64), finite=True), "mxfp8", layout="aiter")
    elements, scales = q.elements.to_torch(), q.scales.to_torch()
    assert_same_values(values(nf.Quantized(elements, scales, "mxfp8", layout="aiter")), values(q))
    with pytest.raises(nf.InvalidValueError, match="strided view"):
        nf.Quantized(elements.T, scales.T, "mxfp8", axis=-2, layout="aiter")
