"""From a fitted regime and a rule to an estimate of the rule's value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, Seed, check_choice, count, quote
from iqlearn.design.history import patterns
from iqlearn.design.propensity import read_propensities
from iqlearn.design.table import as_categorical, recode
from iqlearn.estimators.steps import Fits, QFunction, closure, open_to, training_terms
from iqlearn.inference import values
from iqlearn.inference.resampling import refit_rescued, resampling_units
from iqlearn.inference.values import Estimate

if TYPE_CHECKING:
    from iqlearn.models.regime import RegimeResults

METHODS = ("aipw", "ipw", "plugin")
_NO_CHANCE = 1e-6


@dataclass(frozen=True)
class Valued:
    """An estimate, with each row's final weight."""

    estimate: Estimate
    weights: Array


class Valuation:
    """What the values of all regimes on one fit share: propensities and dropout."""

    def __init__(self, regime: "RegimeResults", method: str, propensity: Any) -> None:
        check_choice("method", method, METHODS)
        self.regime, self.trial, self.method = regime, regime._trial, method
        self.features = [stage.shared_features for stage in regime._stages]
        self.chances = read_propensities(self.trial, propensity)
        given = [stage.reward for stage in regime._stages]
        rewards = [(each.values, each.present) if each else (0.0, True) for each in given]
        self.courses = values.trace_courses(self.trial, self.features, rewards, self.chances)
        self.patients = self.courses[0].ready
        designs = [each._design for each in regime._regressions]
        rows = np.logical_or.reduce([self.patients, *(each.sample.used for each in designs)])
        self.units = resampling_units(designs, rows)

    def of_rule(self, rule: Sequence[Array]) -> Valued:
        """A regime that was not learned from these data, as an arm for each row and stage."""
        self._check(rule)
        q_functions = self.regime._following(rule)
        fits = self.regime._stages[0].fits.branch()
        chosen = [_chosen(q, fits, arms)[0] for q, arms in zip(q_functions, rule, strict=True)]
        return self._estimate(rule, chosen, q_functions)

    def of_learned(self, folds: int | None, rng: Seed) -> Valued:
        """With ``folds``, each is scored by a regime and Q-functions learned without it."""
        q_functions = [stage.q_function for stage in self.regime._stages]
        everyone = np.ones(len(self.patients), dtype=bool)
        rule, chosen = self._recommend(self.regime._stages[0].fits.branch(), everyone)
        self._check(rule)
        in_sample = self._estimate(rule, chosen, q_functions)
        if folds is None:
            return in_sample
        fold = self._folds(folds, rng)
        steps = [step for each in q_functions if each for step in each.steps]
        rule, chosen = np.array(rule), np.array(chosen)
        for each in range(folds):
            fits, _ = refit_rescued(steps, self.units, 1.0 * ((fold != each) & (fold >= 0))[None])
            rows = fold[self.units.unit] == each
            rule[:, rows], chosen[:, rows] = self._recommend(fits, rows)
        self._check(list(rule))
        held_out = self._estimate(list(rule), list(chosen), q_functions, is_held_out=True)
        return replace(
            held_out, estimate=values.with_instability(held_out.estimate, in_sample.estimate)
        )

    def read_rule(self, regime: Any) -> list[Array]:
        """Arms from a label or a function of the data for each stage; −1 where it gives none."""
        treatments, frame = self.trial.treatments, self.trial.table.frame
        if isinstance(regime, dict):
            check_choice("The keys of a regime", set(regime), [{each.name for each in treatments}])
            regime = [regime[each.name] for each in treatments]
        regime = list(regime) if isinstance(regime, list | tuple) else [regime]
        if len(regime) != len(treatments):
            names = quote(each.name for each in treatments)
            raise ValueError(f"A regime needs a label or a function for each of {names}.")
        rule = []
        for treatment, given in zip(treatments, regime, strict=True):
            labels = given(frame.copy()) if callable(given) else given
            if isinstance(labels, pd.Series) and not labels.index.equals(frame.index):
                labels = labels.reindex(frame.index)
            if np.ndim(labels) == 0:
                if not pd.isna(labels) and labels != NOBODY and treatment.labels:
                    check_choice(f"The regime's {treatment.name}", labels, treatment.labels)
                labels = [labels] * len(frame)
            if np.shape(labels) != (len(frame),):
                raise ValueError(
                    f"The rule for {treatment.name!r} must give one label for each row."
                )
            rule.append(recode(as_categorical(labels), treatment.labels))
        return rule

    def _recommend(self, fits: Fits, rows: Array) -> tuple[Any, Any]:
        rule, chosen = [], []
        for stage in self.regime._stages:
            q_values = np.zeros((rows.sum(), 1)) + np.nan
            if stage.q_function is not None:
                terms = {
                    step: each[rows] for step, each in training_terms(stage.q_function).items()
                }
                options = open_to(terms)
                q_values = np.where(options, stage.q_function.q_values(fits, terms)[:, 0].T, np.nan)
            rule.append(self.regime._best(q_values))
            chosen.append(np.nan_to_num(q_values[np.arange(len(q_values)), rule[-1]]))
        return rule, chosen

    def _estimate(
        self,
        rule: Sequence[Array],
        chosen: Sequence[Array],
        q_functions: Sequence[QFunction | None],
        *,
        is_held_out: bool = False,
    ) -> Valued:
        base = self.trial.base_weights * self.patients
        augmented = self.method == "aipw"
        phi, final = values.pseudo_outcomes(
            self.courses, rule, chosen if augmented else [0.0] * len(rule)
        )
        if self.method == "plugin":
            assert q_functions[0] is not None
            refit = partial(_plug_in, q_functions[0], rule[0], self.patients)
            value, df = np.average(chosen[0], weights=base), len(self.units) - 1
            return Valued(
                Estimate(float(value), np.zeros((2, len(base))), df, ((1, refit),)), final
            )
        if not final.any():
            raise ValueError("No patient followed this regime to the end, so its value is unknown.")
        effective = values.effective_size(base * final, self.units)
        if not augmented:
            outcome = np.divide(phi, final, out=np.zeros_like(phi), where=final > 0)
            return Valued(values.weighted_mean(outcome, base * final, effective), final)
        # Residuals of the rows that a model was fitted to understate their noise.
        steps = closure(step for each in q_functions if each for step in each.steps)
        spent = (
            0
            if is_held_out
            else sum(s.sample.solver.rank for s in steps if not s.inputs) / self.patients.sum()
        )
        return Valued(values.weighted_mean(phi, base, effective, min(spent, 0.5)), final)

    def _check(self, rule: Sequence[Array]) -> None:
        """The rule must be possible for every patient who had followed it so far."""
        following = self.patients.copy()
        stages = zip(
            self.trial.treatments, self.courses, self.features, self.chances, rule, strict=True
        )
        for treatment, course, features, chances, arms in stages:
            rows = np.flatnonzero(following & course.ready)
            following &= ~course.ready | (course.arms == arms)
            if features is None:
                continue
            name, wanted = treatment.name, arms[rows]
            if absent := np.count_nonzero(wanted < 0):
                raise ValueError(
                    f"The rule for {name!r} gives {count(absent, 'patient')} none of "
                    f"{quote(treatment.labels)}."
                )
            faults = {"outside their feasible set": ~features.options[rows, wanted]}
            if self.method != "plugin":
                faults["with a propensity of zero"] = chances[rows, wanted] < _NO_CHANCE
            for cause, is_faulty in faults.items():
                if is_faulty.any():
                    labels = quote(treatment.labels[arm] for arm in np.unique(wanted[is_faulty]))
                    raise ValueError(
                        f"The regime gives {count(is_faulty.sum(), 'patient')} a treatment "
                        f"{cause}: {name!r} = {labels}. No patient like them followed it, so its "
                        "value is unknown."
                    )

    def _folds(self, folds: int, rng: Seed) -> Array:
        if not isinstance(folds, int) or not 2 <= folds <= len(self.units):
            raise ValueError(
                f"folds must be a whole number from 2 to {len(self.units):,}, not {folds!r}."
            )
        for treatment in self.trial.treatments:
            for arm, label in enumerate(treatment.labels):
                size = len(
                    np.unique(
                        self.units.unit[self.units.rows[treatment.arms[self.units.rows] == arm]]
                    )
                )
                if size < folds:
                    noun = "patient" if self.trial.clusters is None else "cluster"
                    raise ValueError(
                        f"Only {count(size, noun)} had {treatment.name!r} = {label!r}: too few for "
                        f"{folds} folds. Pass fewer folds=, or cross_fit=False, which is "
                        "optimistic."
                    )
        arms = [each.arms for each in self.trial.treatments]
        # A cluster spans the later treatments, so only the first can stratify it.
        strata = patterns(*(arms if self.trial.clusters is None else arms[:1]))
        return values.assign_folds(self.units, strata, folds, np.random.default_rng(rng))


NOBODY = "(none)"


def _chosen(q_function: QFunction | None, fits: Fits, arms: Array) -> Array:
    """(B, n): each row's Q-value of its arm."""
    if q_function is None:
        return np.zeros((len(fits.weights), len(arms)))
    return np.asarray(
        q_function.q_values(fits, training_terms(q_function))[arms, :, np.arange(len(arms))].T
    )


def _plug_in(q_function: QFunction, arms: Array, patients: Array, weights: Array) -> Array:
    return np.asarray(
        np.average(_chosen(q_function, Fits(weights), arms), axis=1, weights=weights * patients)
    )
