"""The NumPy and CuPy front end: a dependency engine, its autograd, and scheduled training."""

from bytesched.engine import init
from bytesched.engine.arrays import Array, Parameter, array, no_grad
from bytesched.engine.checkpoint import copy_parameters, load, save
from bytesched.engine.dependency import ENGINE, Engine, Var
from bytesched.engine.functions import (
    abs,
    ceil,
    concatenate,
    cos,
    cross_entropy,
    define,
    exp,
    expand_dims,
    floor,
    log,
    matmul,
    maximum,
    minimum,
    power,
    relu,
    round,
    sign,
    sin,
    softmax,
    sqrt,
    take_rows,
    tanh,
    trunc,
)
from bytesched.engine.graphs import cached
from bytesched.engine.optim import SGD, Adam, Optimizer
from bytesched.engine.scheduled import ScheduledOptimizer

push = ENGINE.push
push_async = ENGINE.push_async
wait_to_read = ENGINE.wait_to_read
wait_all = ENGINE.wait_all
monitor = ENGINE.monitor

__all__ = [
    "SGD",
    "Adam",
    "Array",
    "Engine",
    "Optimizer",
    "Parameter",
    "ScheduledOptimizer",
    "Var",
    "abs",
    "array",
    "cached",
    "ceil",
    "concatenate",
    "copy_parameters",
    "cos",
    "cross_entropy",
    "define",
    "exp",
    "expand_dims",
    "floor",
    "init",
    "load",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "monitor",
    "no_grad",
    "power",
    "push",
    "push_async",
    "relu",
    "round",
    "save",
    "sign",
    "sin",
    "softmax",
    "sqrt",
    "take_rows",
    "tanh",
    "trunc",
    "wait_all",
    "wait_to_read",
]
