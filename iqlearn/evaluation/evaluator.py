"""From a fitted regime and a rule to an estimate of the rule's value."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from iqlearn.common import Array, NotEstimableError, Seed, check_choice, count, quote
from iqlearn.core.bootstrap import refit_rescued, resampling_units
from iqlearn.core.least_squares import weighted_quantile
from iqlearn.core.roots import solve_increasing
from iqlearn.core.steps import Fits, QFunction
from iqlearn.evaluation import scores as values
from iqlearn.evaluation.scores import Course, Estimate
from iqlearn.evaluation.targets import Quantile, Threshold
from iqlearn.evaluation.user_rule import read_rule
from iqlearn.regimes.iq.outcome_distribution import ChanceQFunction, Distribution
from iqlearn.trial.assignment import read_propensities
from iqlearn.trial.eligibility import patterns
from iqlearn.trial.future import future_columns
from iqlearn.trial.outcome import TotalOutcome

if TYPE_CHECKING:
    from iqlearn.regimes.regime_results import RegimeResults

METHODS = ("aipw", "ipw", "plugin")
FOLDS = 5
_NO_CHANCE = 1e-6


@dataclass(frozen=True)
class Valued:
    """An estimate, with each row's final weight and, if it is a chance, who had the event.

    For a quantile, ``inverse`` maps a margin to limits among the observed outcomes.
    """

    estimate: Estimate
    weights: Array
    events: Array | None = None
    inverse: Callable[[float], Array] | None = None


@dataclass(frozen=True, eq=False)
class Policy:
    """A regime as an arm for each stage and row.

    Each of ``parts`` is some rows and the fits that score them. A cross-fitted regime keeps its
    ``in_sample`` form.
    """

    rule: Sequence[Array]
    parts: Sequence[tuple[Array, Fits]]
    is_learned: bool
    in_sample: "Policy | None" = None


class Valuation:
    """What the values of all regimes on one fit share: propensities and dropout."""

    def __init__(self, regime: "RegimeResults", method: str, propensity: Any) -> None:
        check_choice("method", method, METHODS)
        self.regime, self.trial, self.method = regime, regime._trial, method
        self.features = [stage.shared_features for stage in regime._stages]
        given = [stage.reward for stage in regime._stages]
        self.outcome = TotalOutcome.of(given)
        self.chances = read_propensities(self.trial, propensity, given)
        rewards = [(each.values, each.present) if each else (0.0, True) for each in given]
        self.courses = values.trace_courses(self.trial, self.features, rewards, self.chances)
        self.patients = self.courses[0].ready
        designs = [each._design for each in regime._regressions]
        rows = np.logical_or.reduce([self.patients, *(each.sample.used for each in designs)])
        self.units = resampling_units(designs, rows)
        self._distributions: dict[Policy, list[Distribution | None]] = {}

    @property
    def scale(self) -> str:
        """What a value is."""
        goal, side = self.regime._goal, "above" if self.trial.direction > 0 else "below"
        if isinstance(goal, Threshold):
            return f"Chance of an outcome {side} {goal.y:g}"
        return f"{goal.tau:g}-quantile of the outcome" if goal else "Mean outcome"

    @property
    def direction(self) -> int:
        """+1 if larger values are better."""
        return 1 if isinstance(self.regime._goal, Threshold) else self.trial.direction

    def policy(self, regime: Any, cross_fit: bool, folds: int, rng: Seed) -> Policy:
        """For a regime as the user gives it; ``None`` is the learned one."""
        if regime is None and cross_fit:
            return self.learned(folds, rng)
        if folds != FOLDS:
            raise ValueError("folds= is only for the learned regime, when it is cross-fitted.")
        if regime is None:
            return self.learned(None, rng)
        return self.fixed(read_rule(self.trial, regime, self.future))

    def future(self, stage: int) -> dict[Hashable, str]:
        """The columns that a rule may not read at a stage."""
        return future_columns(self.regime._stages, stage)

    def fixed(self, rule: Sequence[Array]) -> Policy:
        """A regime that was not learned from these data."""
        self._check(rule)
        # Off the regime's path, a rule may give nothing or the impossible. Those patients still
        # inform the outcome models, so they keep their own treatment.
        whole = []
        for arms, course, features in zip(rule, self.courses, self.features, strict=True):
            is_open = features is not None and features.options[np.arange(len(arms)), arms]
            whole.append(np.where((arms >= 0) & is_open, arms, course.arms))
        return Policy(whole, [self._whole()], is_learned=False)

    def learned(self, folds: int | None, rng: Seed) -> Policy:
        """With ``folds``, each is scored by a regime and Q-functions learned without it."""
        in_sample = self._recommended([self._whole()], None)
        if folds is None:
            return in_sample
        fold = self._folds(folds, rng)
        steps = [each._step for each in self.regime._regressions]
        parts = []
        for each in range(folds):
            fits, _ = refit_rescued(steps, self.units, 1.0 * ((fold != each) & (fold >= 0))[None])
            parts.append((fold[self.units.unit] == each, fits))
        return self._recommended(parts, in_sample)

    def of(self, policy: Policy) -> Valued:
        """The value on the scale of the fit's target."""
        goal, stages = self.regime._goal, self.regime._stages
        if isinstance(goal, Quantile):
            return self._quantile(policy, goal.tau)
        if isinstance(goal, Threshold):
            direction = self.trial.direction
            cut = self.trial.outcome.cut(goal.y, is_below=direction > 0)
            is_better = direction * (self.trial.outcome.values - goal.y) > 0
            return self._chance(policy, cut, is_better, direction)
        means = [each.mean for each in stages]
        if not policy.is_learned:
            means = self.regime._following(policy.rule)
        valued, outcome = self._estimate(policy, means, self.courses), self.trial.outcome.values
        is_binary = np.isin(outcome, (0, 1)).all() and not any(each.reward for each in stages[:-1])
        return replace(valued, events=outcome == 1) if is_binary else valued

    def up_to(self, policy: Policy, y: float) -> Valued:
        """The chance of an outcome of at most y."""
        outcome = self.trial.outcome
        return self._chance(policy, outcome.cut(y, is_below=True), outcome.values <= y, -1)

    def _chance(self, policy: Policy, y: float, events: Array, direction: int) -> Valued:
        """The chance of ``events``: outcomes above y or, with ``direction`` −1, below it."""
        if policy not in self._distributions:
            rule = None if policy.is_learned else policy.rule
            self._distributions[policy] = self.regime._distributions(rule)
        target = self.regime._stages[0].chance
        chances = [
            ChanceQFunction(each, y, direction, target.aim if target else None) if each else None
            for each in self._distributions[policy]
        ]
        courses = [*self.courses[:-1], replace(self.courses[-1], reward=1.0 * events)]
        return replace(self._estimate(policy, chances, courses), events=events)

    def _quantile(self, policy: Policy, tau: float) -> Valued:
        """Invert the distribution function, along the slope of its plain weighted estimate."""
        outcome = self.trial.outcome.values
        weights = self._followers(policy) * self.trial.base_weights

        below = partial(self.up_to, policy)

        def quantile(level: float) -> float:
            return float(weighted_quantile(outcome, weights, level))

        # The step of the distribution function that is nearest to tau decides the quantile.
        scores, position = np.unique(outcome[weights > 0], return_inverse=True)
        reached = np.cumsum(np.bincount(position, weights[weights > 0])) / weights.sum()
        nearest = np.abs(reached[: max(len(scores) - 1, 1)] - tau).argmin()
        start = float(scores[nearest : nearest + 2].mean())
        valued = below(start)
        reach = 2 * np.sqrt(tau * (1 - tau) * np.sum(weights**2)) / weights.sum()
        # Among tied outcomes, the slope must span at least one step.
        while reach < 1 and quantile(tau - reach) == quantile(tau + reach):
            reach *= 1.5
        low, high = max(tau - reach, 0), min(tau + reach, 1)
        level = tau - valued.estimate.value + np.average(outcome <= start, weights=weights)
        slope = (quantile(high) - quantile(low)) / (high - low)
        # The augmentation hardly changes near the quantile, so it is taken at the first guess.
        root, inverse = quantile(level), partial(_map_back, outcome, weights, level, slope)
        if self.method == "plugin":

            def cdf(y: Array) -> Array:
                return np.array([below(y.item()).estimate.value])

            bracket = np.array([quantile(low)]), np.array([quantile(high) + 1e-9 * np.ptp(outcome)])
            root = solve_increasing(cdf, tau, *bracket).item()
            return Valued(valued.estimate.rescaled(root, -slope), valued.weights)
        return Valued(valued.estimate.rescaled(root, -slope), valued.weights, inverse=inverse)

    def _whole(self) -> tuple[Array, Fits]:
        return np.ones(len(self.patients), dtype=bool), self.regime._stages[0].fits.branch()

    def _recommended(self, parts: Sequence[tuple[Array, Fits]], in_sample: Policy | None) -> Policy:
        rule = np.full((len(self.courses), len(self.patients)), -1)
        for rows, fits in parts:
            for arms, stage in zip(rule, self.regime._stages, strict=True):
                if stage.q_function is not None:
                    arms[rows] = stage.best_under(fits, rows)[0]
        self._check(list(rule))
        return Policy(list(rule), parts, True, in_sample)

    def _followers(self, policy: Policy) -> Array:
        _, weights = values.pseudo_outcomes(self.courses, policy.rule, [0.0] * len(self.courses))
        if not weights.any():
            raise NotEstimableError(
                "No patient followed this regime to the end, so its value is unknown."
            )
        return weights

    def _estimate(
        self, policy: Policy, q_functions: Sequence[QFunction | None], courses: Sequence[Course]
    ) -> Valued:
        valued = self._score(policy, q_functions, courses)
        if policy.in_sample is None:
            return valued
        in_sample = self._score(policy.in_sample, q_functions, courses).estimate
        return replace(valued, estimate=values.with_instability(valued.estimate, in_sample))

    def _score(
        self, policy: Policy, q_functions: Sequence[QFunction | None], courses: Sequence[Course]
    ) -> Valued:
        rule, chosen = policy.rule, np.zeros((len(courses), len(self.patients)))
        for rows, fits in policy.parts if self.method != "ipw" else ():
            for stage, q_function in enumerate(q_functions):
                chosen[stage, rows] = _chosen(q_function, fits, rule[stage], rows)[0]
        base = self.trial.base_weights * self.patients
        phi, final = values.pseudo_outcomes(courses, rule, list(chosen))
        if self.method == "plugin":
            assert q_functions[0] is not None
            refit = partial(_plug_in, q_functions[0], rule[0], self.patients)
            value, df = np.average(chosen[0], weights=base), len(self.units) - 1
            return Valued(
                Estimate(float(value), np.zeros((2, len(base))), df, ((1, refit),)), final
            )
        effective = values.effective_size(base * self._followers(policy), self.units)
        if self.method == "ipw":
            total = np.sum(np.broadcast_arrays(*(course.reward for course in courses)), axis=0)
            return Valued(values.weighted_mean(total, base * final, effective), final)
        # Residuals of the rows that a model was fitted to understate their noise.
        fitted = sum(each.size for each in self.features if each)
        spent = 0 if policy.in_sample else fitted / self.patients.sum()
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
                    raise NotEstimableError(
                        f"The regime gives {count(is_faulty.sum(), 'patient')} a treatment "
                        f"{cause}: {name!r} = {labels}. No patient like them followed it, so its "
                        "value is unknown."
                    )

    def _folds(self, folds: int, rng: Seed) -> Array:
        if not isinstance(folds, int) or not 2 <= folds <= len(self.units):
            raise NotEstimableError(
                f"folds must be a whole number from 2 to {len(self.units):,}, not {folds!r}."
            )
        rows = self.units.rows
        for treatment in self.trial.treatments:
            for arm, label in enumerate(treatment.labels):
                size = len(np.unique(self.units.unit[rows[treatment.arms[rows] == arm]]))
                if size < folds:
                    noun = "patient" if self.trial.clusters is None else "cluster"
                    raise NotEstimableError(
                        f"Only {count(size, noun)} had {treatment.name!r} = {label!r}: too few for "
                        f"{folds} folds. Pass fewer folds=, or cross_fit=False, which is "
                        "optimistic."
                    )
        arms = [each.arms for each in self.trial.treatments]
        # A cluster spans the later treatments, so only the first can stratify it.
        strata = patterns(*(arms if self.trial.clusters is None else arms[:1]))
        return values.assign_folds(self.units, strata, folds, np.random.default_rng(rng))


def _chosen(q_function: QFunction | None, fits: Fits, arms: Array, rows: Array) -> Array:
    """(B, rows): each row's Q-value of its arm."""
    if q_function is None:
        return np.zeros((len(fits.weights), rows.sum()))
    q_values = q_function.q_values(
        fits, {step: step.sample.features[rows] for step in q_function.steps}
    )
    return np.asarray(q_values[arms[rows], :, np.arange(rows.sum())].T)


def _plug_in(q_function: QFunction, arms: Array, patients: Array, weights: Array) -> Array:
    chosen = _chosen(q_function, Fits(weights), arms, patients)
    return np.asarray(np.average(chosen, axis=1, weights=weights[:, patients]))


def _map_back(outcome: Array, weights: Array, level: float, slope: float, margin: float) -> Array:
    return weighted_quantile(
        outcome, weights, level + np.array([-margin, margin]) / (slope or np.inf)
    )
