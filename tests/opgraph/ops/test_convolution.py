import numpy as np
import pytest

from opgraph.ops import convolution, winograd


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("strides", [(1, 1), (2, 3)])
def test_bands_give_what_the_whole_image_does(group, strides, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 4, 23, 9)), rng.normal(size=(6, 4 // group, 3, 2))
    attrs = {"group": group, "strides": strides, "dilations": (2, 1), "pads": (2, 0, 1, 1)}
    positions = convolution._window(w.shape, attrs).positions(x.shape[2:])
    g = rng.normal(size=(2, 6, *positions))

    def results():
        y, of_w = np.full_like(g, np.nan), np.full_like(w, np.nan)
        convolution.CONV.kernel(x, w, out=y, **attrs)
        convolution.CONV_WEIGHT_GRAD.kernel(g, x, out=of_w, **attrs)
        return y, of_w

    whole = results()
    monkeypatch.setattr(convolution, "_ENOUGH_COLUMNS", 7)
    monkeypatch.setattr(convolution, "_BAND_BYTES", 1500)
    for got, want in zip(results(), whole, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 0, 0, 0), (3, 0, 1, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-6), ("float64", 1e-13)])
def test_winograd_gives_what_the_definition_does(pads, dtype, tolerance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 30, 37, 65)).astype(dtype).transpose(0, 3, 1, 2)
    w = rng.normal(size=(67, 65, 3, 3)).astype(dtype)
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    want = np.einsum("nchwij,ocij->nohw", windows, w, optimize=True)
    attrs = {"strides": (1, 1), "dilations": (1, 1), "pads": pads}
    got = np.full(want.shape, np.nan, dtype)
    assert winograd.pays(x.shape, w.shape, got.shape, convolution._window(w.shape, attrs))
    convolution.CONV.kernel(x, w, out=got, group=1, **attrs)
    assert np.abs(got - want).max() < tolerance * np.abs(want).max()


def test_an_infinity_reaches_only_the_results_whose_windows_hold_it():
    x, w = np.ones((1, 64, 32, 32), np.float32), np.ones((64, 64, 3, 3), np.float32)
    x[0, 0, 9, 9] = np.inf
    attrs = {"strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    got = np.empty_like(x)
    assert winograd.pays(x.shape, w.shape, got.shape, convolution._window(w.shape, attrs))
    with np.errstate(invalid="ignore"):
        convolution.CONV.kernel(x, w, out=got, group=1, **attrs)
    assert np.isposinf(got[0, :, 8:11, 8:11]).all()
    assert (~np.isfinite(got)).sum() == 64 * 9
