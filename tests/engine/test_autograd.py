import copy

import numpy as np
import pytest

from bytesched import UsageError
from bytesched import engine as E
from bytesched.engine.table import TABLE

LABELS = np.array([[0, 3, 1], [2, 2, 0]])
PAIRS = [[(2, 3), (2, 3)], [(2, 1, 3), (4, 1)], [(), (2, 3)], [(3,), ()], [(), ()]]
PRODUCTS = [
    [(2, 3), (3, 4)],
    [(3,), (3, 4)],
    [(2, 3), (3,)],
    [(3,), (3,)],
    [(5, 2, 3), (3, 4)],
    [(5, 2, 3), (3,)],
    [(3,), (5, 3, 2)],
    [(2, 1, 2, 3), (4, 3, 2)],
]
ANY = [[(2, 3)], [()]]
CUBE = [[(2, 3, 4)]]


def reduction(name):
    def function(x):
        axes = [(None, False), (1, False), (-1, True), ((0, 2), False), (None, True)]
        return E.concatenate([getattr(x, name)(*each).reshape(-1) for each in axes])

    return function, CUBE


CASES = {
    "identity": (E.cached(lambda x: x), ANY),
    "matmul": (lambda a, b: a @ b, PRODUCTS),
    "negative": (lambda x: -x, ANY),
    "add": (lambda a, b: 1 + a + b, PAIRS),
    "subtract": (lambda a, b: 1 - a - b, PAIRS),
    "multiply": (lambda a, b: 2 * a * b * a, PAIRS),
    "divide": (lambda a, b: a / b + 2 / a, PAIRS),
    "power": (lambda a, b: abs(a) ** b + 2**a + b**3, PAIRS),
    "maximum": (E.maximum, PAIRS),
    "minimum": (E.minimum, PAIRS),
    "log": (lambda x: E.log(x * x), ANY),
    "sqrt": (lambda x: E.sqrt(x * x + 1), ANY),
    **{name: (getattr(E, name), ANY) for name in ["exp", "abs", "sin", "cos", "tanh", "relu"]},
    **{name: (getattr(E, name), ANY) for name in ["sign", "floor", "ceil", "round", "trunc"]},
    **{name: reduction(name) for name in ["sum", "mean", "max", "min"]},
    "transpose": (lambda x: x.transpose((1, -1, 0)).T, CUBE),
    "reshape": (lambda x: x.T.reshape(6, -1).reshape((3, 8)), CUBE),
    "expand_dims": (lambda x: E.expand_dims(x, (0, -1)), ANY),
    "concatenate": (lambda a, b: E.concatenate([a, b, a], -1), [[(2, 3), (2, 1)]]),
    "take_rows": (lambda x: E.take_rows(x, LABELS), [[(5, 2)]]),
    "softmax": (lambda x: E.softmax(x) + E.softmax(x, 0), CUBE),
    "cross_entropy": (lambda x: E.cross_entropy(x, LABELS), CUBE),
}
BUILT_IN = set(TABLE)


def test_every_row_of_the_table_has_a_case():
    assert BUILT_IN - {"detach"} == set(CASES)


def finite_difference(function, values, position, head):
    slopes = np.zeros_like(values[position])
    for index in np.ndindex(slopes.shape):
        for nudge in (1e-6, -1e-6):
            moved = [value.copy() for value in values]
            moved[position][index] += nudge
            slopes[index] += (function(*map(E.array, moved)).numpy() * head).sum() / (2 * nudge)
    return slopes


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    function, all_shapes = CASES[name]
    rng = np.random.default_rng(0)
    for shapes in all_shapes:
        values = [np.array(rng.uniform(0.3, 2, s) * rng.choice([-1, 1], s)) for s in shapes]
        parameters = list(map(E.Parameter, values))
        result = function(*parameters)
        head = rng.normal(size=result.shape)
        result.backward(head)
        for position, parameter in enumerate(parameters):
            expected = finite_difference(function, values, position, head)
            np.testing.assert_allclose(
                parameter.grad.numpy(), expected, rtol=1e-5, atol=1e-7, strict=True
            )


@pytest.mark.parametrize("name", CASES)
def test_float32_stays_float32(name):
    function, all_shapes = CASES[name]
    parameters = [E.Parameter(np.ones(shape, np.float32)) for shape in all_shapes[0]]
    result = function(*parameters)
    result.backward()
    assert {result.dtype, *(p.grad.dtype for p in parameters)} == {np.dtype(np.float32)}


def test_large_logits_and_awkward_points_stay_finite():
    logits = E.Parameter([[1000.0, 0.0], [0.0, 1000.0]])
    loss = E.cross_entropy(logits, [0, 0])
    loss.backward()
    assert loss.item() == 500
    assert logits.grad.numpy().tolist() == [[0, 0], [-0.5, 0.5]]
    zero = E.Parameter([0.0, 0.0])
    (zero**0 + zero**2 + E.maximum(zero, 0) + zero.max()).backward()
    assert zero.grad.numpy().tolist() == [1.5, 1.5]


def test_bare_variable_head_and_accumulation():
    x = E.Parameter([1.0, 2.0])
    x.backward()
    x.backward([10, 20])
    assert x.grad.numpy().tolist() == [11, 21]
    with pytest.raises(UsageError, match=r"shape \(3,\), not \(2,\)"):
        x.backward([1, 2, 3])


def test_retained_graph_keeps_the_values_it_was_built_on():
    x = E.Parameter(3.0)
    y = x * x
    y.backward(retain_graph=True)
    x -= 1
    y.backward()
    assert (x.item(), x.grad.item()) == (2, 12)
    with pytest.raises(UsageError, match="retain_graph=True"):
        y.backward()
    assert x.grad.item() == 12


def test_what_is_not_tracked_gets_no_gradient():
    x, frozen = E.Parameter(2.0), E.Parameter(5.0)
    frozen.requires_grad = False
    with E.no_grad():
        constant = x * x
    (x * x.detach() * frozen + constant).backward()
    assert (x.grad.item(), frozen.grad) == (10, None)
    with pytest.raises(UsageError, match="no_grad"):
        constant.backward()


def test_arrays_share_no_memory_with_the_caller():
    source = np.ones(2)
    a, b = E.Parameter(source), E.Parameter(source)
    view = a.T
    (a + b).backward(source)
    source[:] = 7
    a.numpy()[:] = 7
    copy.deepcopy(a).assign(source)
    a *= 2
    a.grad *= 3
    found = [x.numpy().tolist() for x in (a, view, a.grad, b.grad)]
    assert found == [[2, 2], [1, 1], [3, 3], [1, 1]]


def test_each_gradient_is_complete_before_earlier_layers_are_begun():
    weights = [E.Parameter(np.eye(2)) for _ in range(3)]
    loss = (np.ones(2) @ weights[0] @ weights[1] @ weights[2]).sum()
    names = []
    with E.monitor(lambda name, *_: names.append(name.split()[0])):
        loss.backward()
    layer = ["matmul", "accumulate", "matmul"]
    assert names == ["sum", *layer, *layer, *layer[:2]]


def test_deep_graph_needs_no_recursion():
    y = x = E.Parameter(1.0)
    for _ in range(5000):
        y = y + x
    y.backward()
    assert x.grad.item() == 5001


def test_users_extend_the_table():
    leaky = E.define(
        "leaky",
        lambda x, slope: np.where(x > 0, x, slope * x),
        lambda head, _, x, slope: np.where(x > 0, head, slope * head),
    )
    x = E.Parameter([-1.0, 1.0])
    leaky(x, slope=0.25).backward()
    assert x.grad.numpy().tolist() == [0.25, 1]
    with pytest.raises(UsageError, match="already has 'exp'"):
        E.define("exp", np.exp)
    with pytest.raises(UsageError, match=r"shape \(5,\) for an input of shape \(2,\)"):
        E.define("wrong", np.exp, lambda *_: np.ones(5))(x).backward()
    assert x.grad.numpy().tolist() == [0.25, 1]


@pytest.mark.parametrize(
    ("labels", "message"), [([0, -1], "from 0 to 2"), ([[0], [1]], "shape"), ([0.0, 1], "integers")]
)
def test_bad_labels_surface_at_the_next_wait(labels, message):
    loss = 2 * E.cross_entropy(E.Parameter(np.ones((2, 3))), labels)
    with pytest.raises(Exception, match=message):
        loss.backward()
