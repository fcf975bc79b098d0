import numpy as np
import pytest

from bytesched import UsageError
from bytesched import engine as E


def test_each_shape_is_recorded_once_and_all_share_the_parameters():
    recorded, weight = [], E.Parameter(np.eye(2))

    def model(x):
        recorded.append(x.shape)
        hidden = E.tanh(x @ weight)
        hidden += x
        with E.no_grad():
            scale = hidden.max()
        return {"loss": (hidden * hidden).sum() / (scale * x.shape[0]), "hidden": hidden}

    fast, rng = E.cached(model), np.random.default_rng(0)
    with E.no_grad():
        fast(np.ones((3, 2)))
    for rows in (3, 5, 3, 5, 3):
        x, results = rng.normal(size=(rows, 2)), []
        for function in (fast, lambda x: (model(E.array(x)), recorded.pop())[0]):
            weight.grad = None
            out = function(x)
            out["loss"].backward()
            results.append([out["hidden"].numpy(), weight.grad.numpy()])
        np.testing.assert_equal(*results)
        weight -= 0.1 * weight.grad
    assert recorded == [(3, 2), (5, 2)]


def test_replay_tells_arguments_apart_that_were_one_array():
    captured = E.array(5.0)
    inner = E.cached(lambda pair, scale: (pair[0] - pair[1]) * scale + captured)
    outer = E.cached(lambda a, b, scale=1: inner([a, b], scale))
    assert outer(captured, captured).item() == 5
    assert outer(E.array(3.0), E.array(1.0)).item() == 7
    assert outer(E.array(3.0), E.array(1.0), scale=10).item() == 25


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() else -x, "reads an array's value"),
        (lambda x: x.assign(x), "changes an array"),
        (lambda x: x * E.Parameter(1.0), "makes a Parameter"),
        (lambda x: 3, "must return Arrays"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(function, message):
    with pytest.raises(UsageError, match=message):
        E.cached(function)(np.ones(2))
    assert E.array(1.0).item() == 1
