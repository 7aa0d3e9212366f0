import numpy as np
import torch

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate


def test_approximate_gelu_and_its_slope_are_right_to_float32():
    """Also where the exponential overflows or vanishes."""
    x = np.r_[np.linspace(-12, 12, 20_001), -1e15, -100, 100, 1e15].astype("f")
    b = Builder()
    given, ones = b.input("x", x.shape), b.input("g", x.shape)
    y = given.apply("Gelu", approximate="tanh")
    graph = b.finish({"y": y, "slope": ones.apply("GeluGrad", given, approximate="tanh")})
    found = evaluate(graph, {"x": x, "g": np.ones_like(x)}).outputs
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    wanted = torch.nn.functional.gelu(exact, approximate="tanh")
    wanted.sum().backward()
    np.testing.assert_allclose(found["y"], wanted.detach(), rtol=2e-7, atol=5e-8)
    np.testing.assert_allclose(found["slope"], exact.grad, rtol=0, atol=3e-7)
