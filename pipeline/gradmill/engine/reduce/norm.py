"""The form `norm`: no gradient, only the norms that every reducer keeps."""

from gradmill.engine.reduce.reducer import Reducer
from gradmill.engine.reduce.stacking import StackingReduction


class NormReducer(Reducer):
    """Its rows have no numbers."""

    reduction = StackingReduction
