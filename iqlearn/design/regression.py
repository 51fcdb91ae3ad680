"""One regression of a trial: its formula checked, its rows settled and its design built."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iqlearn.common import Array, count, naming, quote
from iqlearn.design.arrays import Features, Sample
from iqlearn.design.encoder import Encoder
from iqlearn.design.formula import Formula, Term, Variable, bare, columns_of, variables_of
from iqlearn.design.table import Table
from iqlearn.design.trial import Treatment, Trial, check_everyone_treated, read_outcome
from iqlearn.design.variable import available
from iqlearn.numerics.least_squares import CollinearError, LeastSquares


@dataclass(frozen=True)
class Regression:
    """The design of one regression.

    ``left_out`` counts the rows that it does not use, by the first reason that applies.
    ``outcome`` is the trial's final outcome, whatever the response of this regression.
    """

    title: str
    trial: Trial
    stage: int
    formula: Formula
    outcome: Variable
    encoder: Encoder
    names: tuple[str, ...]
    sample: Sample
    left_out: Mapping[str, int]

    @property
    def treatment(self) -> Treatment:
        return self.trial.treatment(self.stage)

    def features(self, new: Table | None) -> Features:
        if new is None:
            return self.sample.features
        with naming(self.title):
            return _encode(self.encoder, new, self.treatment)


def design_last_stage(trial: Trial, text: str) -> tuple[Regression, Array]:
    """The regression of the outcome, and that outcome with zeros for gaps."""
    stage = len(trial.treatments)
    title = f"Stage-{stage} model"
    with naming(title):
        formula = trial.parse(text)
        if formula.outcome is None:
            raise ValueError(
                f"the formula needs the outcome on its left, as in 'y ~ ...': {text!r}"
            )
        outcome = read_outcome(trial.table, formula.outcome, trial.functions)
        check_everyone_treated(trial, ~np.isnan(outcome))
        needs = _present(trial, [formula.outcome])
        regression = _design(title, trial, stage, formula, formula.outcome, needs, True)
    return regression, np.nan_to_num(outcome)


def design_earlier_stage(
    title: str, text: str, stage: int, source: Regression, *, needs_treatment: bool = True
) -> Regression:
    """A regression whose response comes from the fit of ``source``.

    A later stage predicts for every row that has its terms, even without an outcome. A regression
    of the same stage passes on residuals, which only its own rows have.
    """
    with naming(title):
        formula = source.trial.parse(text)
        if formula.outcome is not None:
            raise ValueError(
                f"its response comes from stage {stage + 1}, so {formula.outcome.label!r} cannot "
                "stand on the left. Start the formula with '~'."
            )
        if source.stage > stage:
            needs = {f"no stage-{source.stage} prediction": source.sample.features.covered}
        else:
            needs = {"no residual": source.sample.used}
        return _design(title, source.trial, stage, formula, source.outcome, needs, needs_treatment)


def _design(
    title: str,
    trial: Trial,
    stage: int,
    formula: Formula,
    outcome: Variable,
    needs: dict[str, Array],
    needs_treatment: bool,
) -> Regression:
    treatment = trial.treatment(stage)
    _check_time_order(formula, trial, stage, outcome)
    main, contrast = _split_terms(formula, trial, stage)
    if needs_treatment and not contrast:
        raise ValueError(
            f"{formula.text!r} leaves out the treatment {treatment.name!r}. Add it, alone or with "
            f"the covariates that may tailor it: {treatment.name} * (...)."
        )
    needs = needs | _present(trial, [bare(treatment.name), *variables_of(formula.terms)])
    used, left_out = settle_rows(trial.table, needs)
    _check_arms(treatment, used)
    labels: dict[Hashable, Sequence[Hashable]] = {t.name: t.labels for t in trial.treatments}
    encoder = Encoder([main, contrast], trial.table, used, trial.functions, labels)
    names = encoder.names[0] + [
        code if name == "Intercept" else f"{code}:{name}"
        for code in treatment.code_names
        for name in encoder.names[1]
    ]
    check_enough_rows(names, used, left_out, encoder)
    features = _encode(encoder, trial.table, treatment)
    solver = prepare_solver(features.matrix(treatment.arms), used, names)
    sample = Sample(features, treatment.arms, used, solver)
    return Regression(
        title, trial, stage, formula, outcome, encoder, tuple(names), sample, left_out
    )


def settle_rows(table: Table, needs: Mapping[str, Array]) -> tuple[Array, dict[str, int]]:
    """The rows that meet every need, and how many each need was the first to rule out."""
    used = table.occupied.copy()
    left_out = {}
    for reason, met in needs.items():
        if lost := int((used & ~met).sum()):
            left_out[reason] = lost
        used &= met
    if not used.any():
        raise ValueError(f"no row is left to fit ({_describe_left_out(left_out)}).")
    return used, left_out


def describe_rows(used: int, left_out: Mapping[str, int]) -> str:
    return f"{count(used)} used" + (
        f" (left out, {_describe_left_out(left_out)})" if left_out else ""
    )


def _describe_left_out(left_out: Mapping[str, int]) -> str:
    return "; ".join(f"{reason}: {rows:,}" for reason, rows in left_out.items())


def present_rows(
    variables: Sequence[Variable], table: Table, functions: Mapping[str, Any], missing: str
) -> dict[str, Array]:
    """For each column, the rows that have it, keyed by the reason for leaving out the rest."""
    masks = available(variables, table, functions)
    for name, mask in masks.items() if missing == "raise" else ():
        if gaps := (table.occupied & ~mask).sum():
            raise ValueError(
                f"{name!r} is missing in {count(gaps)}. Fill them in, or pass missing='drop'."
            )
    return {f"{name} missing": mask for name, mask in masks.items()}


def check_enough_rows(
    names: Sequence[str],
    used: Array,
    left_out: Mapping[str, int],
    encoder: Encoder,
    remedy: str = "fewer terms",
) -> None:
    if not names:
        raise ValueError("the formula has no terms.")
    if used.sum() <= len(names):
        raise ValueError(
            f"too few rows: {describe_rows(used.sum(), left_out)} for {len(names):,} coefficients."
            + (encoder.largest_factor() or f" Use {remedy}.")
        )


def prepare_solver(design: Array, used: Array, names: Sequence[str]) -> LeastSquares:
    """The solver for a design, or an error that names a redundant column."""
    if not np.isfinite(design).all():
        overflowing = np.array(names)[~np.isfinite(design).all(axis=0)].tolist()
        raise ValueError(f"{quote(overflowing)} is too large to compute. Rescale its columns.")
    try:
        return LeastSquares(design, used)
    except CollinearError as error:
        partners = [names[position] for position in error.partners]
        cause = f"collinear with {quote(partners)}" if partners else "zero"
        raise ValueError(
            f"{names[error.column]!r} is {cause} in the {count(used.sum())} used, so its effect "
            "cannot be estimated. Leave out that term, or merge rare levels."
            + (_SPLINE_HINT if names[error.column].count("cr(") else "")
        ) from None


_SPLINE_HINT = ' Beside an intercept, cr() needs constraints="center".'


def _present(trial: Trial, variables: Sequence[Variable]) -> dict[str, Array]:
    return present_rows(variables, trial.table, trial.functions, trial.missing)


def _encode(encoder: Encoder, table: Table, treatment: Treatment) -> Features:
    (main, contrast), covered = encoder.encode(table)
    return Features(main, contrast, treatment.coding, covered)


def _check_time_order(formula: Formula, trial: Trial, stage: int, outcome: Variable) -> None:
    columns = set(columns_of(formula.terms))
    future = [each.name for each in trial.treatments[stage:] if each.name in columns]
    # A change score shares its baseline with the covariates; only the whole of it is the outcome.
    if columns.issuperset(outcome.columns):
        future.append(outcome.label)
    if future:
        raise ValueError(
            f"the formula uses {quote(future)}, which is not known when the stage-{stage} "
            "treatment is chosen. List only earlier columns; a dot brings in every column."
        )
    for variable in variables_of(formula.terms):
        for position, treatment in enumerate(trial.treatments[:stage], start=1):
            name = treatment.name
            allowed = position < stage and name in variable.only_compared
            if variable.code is not None and name in variable.columns and not allowed:
                raise ValueError(
                    f"the treatment {name!r} stands inside {variable.label}. Treatments are coded "
                    f"for you: write {name} alone, or in an interaction such as {name}:x."
                )


def _split_terms(formula: Formula, trial: Trial, stage: int) -> tuple[list[Term], list[Term]]:
    """The terms without the treatment, and those with it, from which it is then removed."""

    def without(treatment: Treatment, terms: list[Term]) -> list[Term]:
        own = bare(treatment.name)
        return [tuple(each for each in term if each != own) for term in terms if own in term]

    terms, own = list(formula.terms), trial.treatment(stage)
    # For a factor in R, A:x without x gives every arm its own slope. A code of ±1 does that only
    # beside x, so x is added where a factor is plainly meant.
    for treatment in trial.treatments[:stage]:
        if formula.has_nesting or (treatment is own and len(own.labels) > 2):
            terms += [
                term for term in without(treatment, terms) if set(term) not in map(set, terms)
            ]
    main = [term for term in terms if bare(own.name) not in term]
    return sorted(main, key=bool), sorted(without(own, terms), key=bool)


def _check_arms(treatment: Treatment, used: Array) -> None:
    sizes = np.bincount(treatment.arms[used], minlength=len(treatment.labels))
    if absent := [label for label, size in zip(treatment.labels, sizes, strict=True) if not size]:
        raise ValueError(
            f"none of the {count(used.sum())} that can be used has {treatment.name!r} equal to "
            f"{quote(absent)}. Fill in those patients' gaps, or remove their rows."
        )
