"""What a fitted regime offers, whichever method learned it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np
import pandas as pd

from iqlearn.common import Array, Seed, check_alpha, check_choice, fixed_seed
from iqlearn.core.steps import LogisticStep, QFunction
from iqlearn.evaluation.embedded import EmbeddedRegimes, compare_embedded
from iqlearn.evaluation.evaluator import FOLDS, Valuation
from iqlearn.evaluation.targets import Quantile, Threshold
from iqlearn.evaluation.user_rule import by_stage, name_rule
from iqlearn.evaluation.value import Value, make_value
from iqlearn.formula.labels import position
from iqlearn.formula.table import as_pandas
from iqlearn.regimes.fitted import Stage
from iqlearn.regimes.intervals import XI, Intervals
from iqlearn.regimes.iq.outcome_distribution import Distribution
from iqlearn.regimes.model_checks import check_table, influence_table
from iqlearn.regimes.regression_results import RegressionResults, summary_options, with_details
from iqlearn.regimes.report import build_report
from iqlearn.regimes.rule_plot import plot_rule
from iqlearn.regimes.summaries import checks_section, describe_trial, treatment_table
from iqlearn.reporting import diagnostics, trial_plots
from iqlearn.reporting.summary import Section, Summary
from iqlearn.trial.flow import flow_table
from iqlearn.trial.trial import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Regime = TypeVar("Regime", bound="RegimeResults")


@dataclass(frozen=True, repr=False, eq=False)
class RegimeResults(ABC):
    """A treatment regime learned from a trial.

    Wherever a method takes ``new``, ``None`` means the training rows. Output keeps the index and
    order of ``new`` and the user's treatment labels. Stages are counted from 1.
    """

    _stages: tuple[Stage, ...]
    _learner: ClassVar[str]

    def predict(self, new: pd.DataFrame | None = None, *, stage: int = 1) -> pd.DataFrame:
        """Q-values: the expected outcome of each treatment, if later ones are chosen best.

        Returns
        -------
        DataFrame
            One column for each treatment label. A row that lacks a covariate is missing.
        """
        fitted = self._stage(stage)
        return pd.DataFrame(fitted.q_values(new), self._index(new), fitted.labels)

    def recommend(self, new: pd.DataFrame | None = None, *, stage: int = 1) -> "pd.Series[Any]":
        """The treatment with the best Q-value. A tie goes to the first level."""
        fitted = self._stage(stage)
        return pd.Series(fitted.labels).reindex(fitted.best(new)).set_axis(self._index(new))

    def q_conf_int(
        self,
        new: pd.DataFrame | None = None,
        *,
        stage: int = 1,
        alpha: float = 0.05,
        method: str | None = None,
        reps: int = 1000,
        rng: Seed = 0,
        xi: float | Literal["auto"] = XI,
    ) -> pd.DataFrame:
        """Confidence intervals for the Q-values. They cover the working models' target.

        Parameters
        ----------
        method : {"m_out_of_n", "wald", "percentile", "basic", "aci"}, optional
            By default ``"wald"`` at the last stage and ``"m_out_of_n"`` before it, where the
            others can under-cover if some patients have no later treatment effect. ``"aci"``, the
            adaptive confidence interval, is for Q-learning.
        reps : int
            The number of resamples. Each refits every stage.
        rng : int or Generator
            The default is a fixed seed, so a script gives the same numbers on every run.
        xi : float or "auto"
            How far m falls below n. ``"auto"`` chooses it by a double bootstrap.

        Returns
        -------
        DataFrame
            ``estimate``, ``lower`` and ``upper``, indexed by row and treatment. ``attrs`` holds
            the method and, for resampling, ``m``, ``no_effect_share`` and ``singular``.
        """
        fitted = self._stage(stage)
        options = fitted.options(alpha, method, reps, rng, xi)
        intervals = fitted.intervals(new, np.eye(len(fitted.labels)), options)
        return _interval_frame(intervals, _by_treatment(self._index(new), fitted.labels))

    def effect_conf_int(
        self,
        new: pd.DataFrame | None = None,
        *,
        stage: int = 1,
        alpha: float = 0.05,
        method: str | None = None,
        reps: int = 1000,
        rng: Seed = 0,
        xi: float | Literal["auto"] = XI,
        against: Hashable | None = None,
    ) -> pd.DataFrame:
        """Confidence intervals for Q(second level) − Q(first level), one row for each patient.

        With more levels, each is set against the first, and rows are indexed by treatment too.
        ``against`` names another level to compare with. The other options are those of
        :meth:`q_conf_int`.
        """
        fitted, index = self._stage(stage), self._index(new)
        options = fitted.options(alpha, method, reps, rng, xi)
        labels = fitted.labels.tolist()
        arm = 0 if against is None else position(against, labels)
        if arm < 0:
            check_choice("against", against, labels)
        intervals = fitted.intervals(new, fitted.against(arm), options)
        if len(labels) > 2:
            index = _by_treatment(index, fitted.labels.delete(arm))
        return _interval_frame(intervals, index)

    def recommend_set(
        self,
        new: pd.DataFrame | None = None,
        *,
        stage: int = 1,
        alpha: float = 0.05,
        margin: float = 0,
        method: str | None = None,
        reps: int = 1000,
        rng: Seed = 0,
        xi: float | Literal["auto"] = XI,
    ) -> pd.DataFrame:
        """The treatments that the data cannot rule out, as a boolean column for each.

        A treatment is ruled out when an interval shows another to be better by more than
        ``margin``. With J treatments, each interval has level alpha / (J − 1). The recommended
        treatment always stays, and a row that lacks a covariate is missing.
        """
        if not margin >= 0:
            raise ValueError(f"margin must be a difference in outcome from 0 up, not {margin!r}.")
        fitted = self._stage(stage)
        arms = np.eye(len(fitted.labels))
        first, second = np.triu_indices(len(arms), 1)
        options = fitted.options(alpha, method, reps, rng, xi)
        rivals = fitted.designs[0].sample.features.options.sum(axis=1).max() - 1
        options = replace(options, alpha=alpha / max(rivals, 1))
        gains = fitted.intervals(new, fitted.direction * (arms[second] - arms[first]), options)
        margin += fitted.tie
        defeats = (gains.lower > margin) @ arms[first] + (gains.upper < -margin) @ arms[second]
        values, best = fitted.q_values(new), fitted.best(new)[:, None]
        kept = ((defeats == 0) & ~np.isnan(values)) | (best == np.arange(len(arms)))
        frame = pd.DataFrame(kept, self._index(new), fitted.labels)
        if (best < 0).any():
            frame = frame.astype("boolean").mask(np.broadcast_to(best < 0, kept.shape))
        return with_details(frame, gains)

    def value(
        self,
        regime: Any = None,
        *,
        method: str = "aipw",
        propensity: Any = None,
        cross_fit: bool = True,
        folds: int = FOLDS,
        rng: Seed = 0,
    ) -> Value:
        """The mean outcome if every patient followed a regime; with a target, that target.

        Parameters
        ----------
        regime : sequence, optional
            For each stage, a label or a function that takes the data known by then and returns
            labels. It must have been chosen without looking at the outcomes. ``None`` is the
            learned regime.
        method : {"aipw", "ipw", "plugin"}
            The augmented estimate is consistent if either the propensities or the Q-functions are
            right. ``"ipw"`` needs the first, and ``"plugin"`` the second.
        propensity : number or mapping, optional
            For each treatment: its labels' probabilities, a formula, or a column that holds the
            probability of the treatment received. A number means equal allocation. By default,
            the observed share of each treatment, within earlier treatments, among the eligible.
        cross_fit : bool
            For the learned regime: score each of ``folds`` folds by a regime learned without it.
            Judging a regime on its own training rows is optimistic.
        """
        valuation, seed = Valuation(self, method, propensity), fixed_seed(rng)
        valued = valuation.of(valuation.policy(regime, cross_fit, folds, seed))
        if regime is not None:
            return make_value(
                valuation, valued, name_rule(by_stage(self._trial, regime)), propensity, seed
            )
        note = f"Cross-fitted in {folds} folds" if cross_fit else "Not cross-fitted: optimistic"
        return make_value(
            valuation, valued, f"the {self._learner} regime", propensity, seed, [note]
        )

    def embedded_regimes(
        self,
        *,
        by: Mapping[str, str] | None = None,
        method: str = "aipw",
        propensity: Any = None,
        alpha: float = 0.05,
        rng: Seed = 0,
    ) -> EmbeddedRegimes:
        """The value of every fixed regime in the design, and their pairwise differences.

        A regime has one label for each stage. Where patients fall into groups with different
        feasible sets, or different values of the column that ``by`` gives for that treatment, it
        has one for each group, joined by slashes. The other options are those of :meth:`value`.
        """
        return compare_embedded(
            Valuation(self, method, propensity), propensity, by or {}, alpha, fixed_seed(rng)
        )

    def patient_flow(self) -> pd.DataFrame:
        """For each path of treatments: its ``patients``, those ``with outcome``, those ``lost``."""
        return flow_table(self._trial)

    def plot_flow(self) -> "Figure":
        """A diagram of :meth:`patient_flow`."""
        return trial_plots.plot_flow(self.patient_flow())

    @abstractmethod
    def update(self: Regime, **changes: Any) -> Regime:
        """Refit with some arguments changed. In a formula, a dot stands for the old terms."""

    def summary(
        self, alpha: float = 0.05, *, method: str = "m_out_of_n", reps: int = 1000, rng: Seed = 0
    ) -> Summary:
        """The treatments, the share of patients recommended each, every regression, and checks.

        The options are for the regressions that resample; ``method="wald"`` spares them that.
        """
        options = summary_options(alpha, method, reps, rng)
        sections = [each._section(options) for each in self._regressions]
        resamples = method != "wald"
        return self._summary(
            sections, check_table(self._stages, alpha, resamples=resamples), resamples
        )

    def plot_diagnostics(self) -> "Figure":
        """The four residual panels of every regression, one row each."""
        return diagnostics.plot_residuals(
            [
                each._residuals()
                for each in self._regressions
                if not isinstance(each._step, LogisticStep)
            ]
        )

    def plot_rule(
        self,
        x: str,
        *,
        stage: int = 1,
        at: Mapping[str, Any] | None = None,
        bands: bool | None = None,
        alpha: float = 0.05,
        reps: int = 1000,
        rng: Seed = 0,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """The treatment effect against the column ``x``; the rule changes where it crosses zero.

        Points are the patients, marked by recommendation. The curve is for a reference patient,
        with the median or commonest value of each other covariate unless ``at`` gives one. The
        inner band is ``effect_conf_int`` at each point; the outer covers the whole curve at once.
        They are drawn unless that needs a slow loop of refits; ``bands`` overrules this.
        """
        fitted = self._stage(stage)
        options = fitted.options(alpha, reps=reps, rng=rng)
        has_bands = fitted.is_quick if bands is None else bands
        return plot_rule(fitted, x, at or {}, options if has_bands else None, ax)

    def checks(self, alpha: float = 0.05) -> pd.DataFrame:
        """Tests of the working models.

        Returns
        -------
        DataFrame
            Indexed by model and check: ``statistic``, ``pvalue``, whether it is ``flagged`` at
            level ``alpha``, and then what to ``try``. P-values are not adjusted for their number.
        """
        check_alpha(alpha)
        return check_table(self._stages, alpha, resamples=True)

    def influence(self) -> pd.DataFrame:
        """The patients, most influential first.

        Returns
        -------
        DataFrame
            Cook's distance in each regression, and for each stage how many other patients'
            recommendations flip without that patient.
        """
        return influence_table(self._stages)

    def report(
        self,
        path: str | PathLike[str],
        *,
        title: str = "Treatment regime report",
        propensity: Any = None,
        alpha: float = 0.05,
        rng: Seed = 0,
    ) -> None:
        """Write one self-contained HTML page for a clinical collaborator.

        It has the patient flow, the rules in words, intervals, values, tables and plots. Patients
        appear as unnamed points in the plots, and in no table. Coefficients that would describe a
        group of under ten patients are withheld.
        """
        Path(path).write_text(build_report(self, title, propensity, alpha, rng), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n  ".join([self._title(), *map(repr, self._regressions)])

    @abstractmethod
    def _following(self, rule: Sequence[Array]) -> list[QFunction | None]:
        """Each stage's Q-function when later treatments follow ``rule``, an arm for each row."""

    def _distributions(self, rule: Sequence[Array] | None) -> list[Distribution | None]:
        """The same for the outcome's distribution; without ``rule``, under the best treatments."""
        raise NotImplementedError

    @property
    def _goal(self) -> Threshold | Quantile | None:
        return None

    def _summary(
        self, regressions: Sequence[Section], checks: pd.DataFrame, is_whole: bool
    ) -> Summary:
        about = [*self._about(), *self._settings()]
        sections = [
            Section(
                "Treatments",
                treatment_table(self._stages),
                about,
                formats={"share recommended": "percent"},
            ),
            *regressions,
            checks_section(checks, not is_whole and bool(self._stages[0].density)),
        ]
        note = "Estimates and intervals refer to the working models, and cannot repair a wrong one."
        return Summary(self._title(), sections, [note])

    def _title(self) -> str:
        return f"{self._learner} results"

    def _about(self) -> list[str]:
        return describe_trial(self._stages)

    def _settings(self) -> list[str]:
        return []

    @property
    def _trial(self) -> Trial:
        return self._stages[0].trial

    @property
    def _regressions(self) -> list[RegressionResults]:
        """In the order of fitting: the last stage first."""
        return [each for stage in reversed(self._stages) for each in stage.regressions]

    def _stage(self, stage: int) -> Stage:
        check_choice("stage", stage, range(1, len(self._stages) + 1))
        return self._stages[stage - 1]

    def _options(self) -> dict[str, Any]:
        """The arguments that both learners take, as this fit had them."""
        return {"data": self._trial.table.frame, **vars(self._trial.settings)}

    def _index(self, new: pd.DataFrame | None) -> "pd.Index[Any]":
        return (self._trial.table.frame if new is None else as_pandas(new)).index


def _by_treatment(rows: "pd.Index[Any]", labels: "pd.Index[Any]") -> pd.MultiIndex:
    """Each row's own index, of however many levels, with the treatment as one more."""
    rows = rows if isinstance(rows, pd.MultiIndex) else pd.MultiIndex.from_arrays([rows])
    codes: list[Any] = [np.repeat(each, len(labels)) for each in rows.codes]
    codes.append(np.tile(np.arange(len(labels)), len(rows)))
    name = "treatment" if labels.name in rows.names else labels.name
    levels: list[Any] = [*rows.levels, labels]
    return pd.MultiIndex(levels, codes, names=[*rows.names, name], verify_integrity=False)


def _interval_frame(intervals: Intervals, index: "pd.Index[Any]") -> pd.DataFrame:
    columns = {name: getattr(intervals, name).ravel() for name in ("estimate", "lower", "upper")}
    return with_details(pd.DataFrame(columns, index=index), intervals)
