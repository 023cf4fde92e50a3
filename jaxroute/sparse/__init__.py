"""Training steps whose cost doesn't grow with the table."""

from jaxroute.sparse._carry_over import carry_over
from jaxroute.sparse._grad import grad, value_and_grad
from jaxroute.sparse._lazy import lazy
from jaxroute.sparse._row_grad import RowGrad
from jaxroute.sparse._rowwise_adagrad import rowwise_adagrad
from jaxroute.sparse._trees import add, global_norm, pmean, psum

__all__ = [
    "RowGrad",
    "add",
    "carry_over",
    "global_norm",
    "grad",
    "lazy",
    "pmean",
    "psum",
    "rowwise_adagrad",
    "value_and_grad",
]
