"""How a user gives one of IQ-learning's stage-1 models."""

from typing import Any, Protocol

from iqlearn.formula.terms import has_dot, split_sides, terms_alone, update_formula


class Estimator(Protocol):
    """A scikit-learn regressor."""

    def fit(self, X: Any, y: Any) -> Any: ...

    def predict(self, X: Any) -> Any: ...


# A regressor alone, or ``None``, takes default terms.
Model = str | tuple[str | None, Estimator | None] | Estimator | None


def split_model(model: Model, default_formula: str | None) -> tuple[str, Estimator | None]:
    """The formula, and the regressor or ``None``."""
    if isinstance(model, str):
        return model, None
    formula, regressor = model if isinstance(model, tuple | list) else (None, model)
    if formula is None and default_formula is not None:
        formula = terms_alone(default_formula)
    if not isinstance(formula, str) or not (regressor is None or hasattr(regressor, "predict")):
        raise TypeError(
            f"A model is a formula, or a pair of a formula and a regressor, not {model!r}."
        )
    return formula, regressor


def update_model(old: Model, new: Model, default_formula: str) -> Model:
    """A formula with a dot changes the old model's terms, and keeps its regressor."""
    formula, regressor = split_model(old, default_formula)
    if isinstance(new, tuple | list) and isinstance(new[0], str):
        return update_formula(formula, new[0]), new[1]
    if not isinstance(new, str):
        return new
    updated = update_formula(formula, new)
    keeps_regressor = regressor is not None and has_dot(split_sides(new)[1])
    return (updated, regressor) if keeps_regressor else updated
