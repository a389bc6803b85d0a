"""An array in place of a flag or a choice is an error that names the argument."""

import numpy as np
import pytest

import glmkit as gk

CALLS = [
    ("exponentiate", lambda fit, value: fit.coefficients(exponentiate=value)),
    ("standardize", lambda fit, value: fit.coefficients(standardize=value)),
    ("exponentiate", lambda fit, value: gk.table([fit.coefficients()], exponentiate=value)),
    ("stars", lambda fit, value: gk.table([fit], stars=value)),
    ("adjust", lambda fit, value: fit.coefficients().contrast(adjust=value)),
    ("adjust", lambda fit, value: fit.test("x = 0", adjust=value)),
]


@pytest.mark.parametrize(("argument", "call"), CALLS)
def test_array_raises_request_error(argument, call):
    fit = gk.glm("y ~ x", {"y": [1, 3, 2, 6], "x": [1, 2, 3, 4]}, "poisson")
    with pytest.raises(gk.RequestError, match=argument):
        call(fit, np.array([True, False]))
