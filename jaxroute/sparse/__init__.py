"""Training steps whose cost doesn't grow with the table."""

from jaxroute.sparse._grad import grad, value_and_grad
from jaxroute.sparse._lazy import lazy
from jaxroute.sparse._row_grad import RowGrad, add, global_norm
from jaxroute.sparse._rowwise_adagrad import rowwise_adagrad

__all__ = ["RowGrad", "add", "global_norm", "grad", "lazy", "rowwise_adagrad", "value_and_grad"]
