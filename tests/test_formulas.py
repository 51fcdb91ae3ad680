"""R's spellings, against columns computed by hand."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from helpers import all_q_values, assert_close, fit_q

import iqlearn as iq


@pytest.fixture
def data(trial):
    return trial.assign(k=trial.index % 3 + 1, code=[f"0{row % 3}" for row in trial.index])


@pytest.mark.parametrize(
    ("term", "by_hand"),
    [
        ("log(age)", lambda d: np.log(d.age)),
        ("log(age, 10)", lambda d: np.log10(d.age)),
        ("np.log(age)", lambda d: np.log(d.age)),
        ("I(k^2)", lambda d: d.k**2),
        ("I(k^-1)", lambda d: 1 / d.k),
        ("ifelse(age > 50, score, 0)", lambda d: d.score * (d.age > 50)),
        ("ifelse(k == 1 & female, 1, 0)", lambda d: 1 * ((d.k == 1) & (d.female == 1))),
        ("I(!k > 1 | age < 45)", lambda d: 1 * ((d.k <= 1) | (d.age < 45))),
        ("I((k > 1) + (age > 50))", lambda d: 1 * (d.k > 1) + 1 * (d.age > 50)),
        ("I(score * (A1 == 1))", lambda d: d.score * (d.A1 == 1)),
        ("pmax(score, 0)", lambda d: d.score.clip(lower=0)),
        (
            "pmin(score, mid, k - 2)",
            lambda d: d.assign(k=d.k - 2)[["score", "mid", "k"]].min(axis=1),
        ),
        ("scale(age, center=30, scale=5)", lambda d: (d.age - 30) / 5),
        ("center(k > 1L)", lambda d: (d.k > 1) - (d.k > 1).mean()),
        ("I(-(k > 1))", lambda d: -1 * (d.k > 1)),
        ("scale(age)", lambda d: (d.age - d.age.mean()) / d.age.std()),
    ],
)
def test_expressions(data, term, by_hand):
    written = fit_q(data, f"y ~ A2 * {term}")
    expected = fit_q(data.assign(z=by_hand(data)), "y ~ A2 * z")
    assert_close(written.stage(2).params, expected.stage(2).params)
    assert_close(all_q_values(written, data[:5]), all_q_values(expected)[:5])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("y ~ (age + mid + A2)^2", "y ~ age * mid + A2 * (age + mid)"),
        ("y ~ A2 * factor(k)", "y ~ A2 * (I(k == 2) + I(k == 3))"),
        ("y ~ A2 * as.factor(k)", "y ~ A2 * C(k, Treatment(2))"),
        ("y ~ A2 * factor(code)", "y ~ A2 * C(k, Sum)"),
        ("y ~ A2 * poly(age, 2)", "y ~ A2 * (age + I(age**2))"),
        ("y ~ A2 * poly(age, 2, raw=TRUE)", "y ~ A2 * (age + I(age**2))"),
        ("y ~ . - code + mid:A2", "y ~ age + female + score + A1 + k + A2 * mid"),
        ("y ~ A1 / A2", "y ~ A1 * A2"),
        ("y ~ A2 / mid", "y ~ A2 * mid"),
        ("y ~ A2 + mid + -1", "y ~ 0 + A2 + mid"),
        ("y ~ A2 * factor(k, [3, 1, 2])", "y ~ A2 * factor(k)"),
        ("y ~ A2 + bs(age, knots=50)", "y ~ A2 + poly(age, 3) + pmax(age - 50, 0):I((age - 50)^2)"),
        ("y - score ~ A2 * mid", "I(y - score) ~ A2 * mid"),
        ("y > 3 ~ A2 * mid", "ifelse(y > 3, 1, 0) ~ A2 * mid"),
    ],
)
def test_equivalent_formulas(data, written, meant):
    assert_close(all_q_values(fit_q(data, written)), all_q_values(fit_q(data, meant)))


def test_poly_has_the_coefficients_of_r(data):
    """In R, poly(1:3, 2) is (−1, 0, 1)/√2 and (1, −2, 1)/√6; here each value has 66 rows."""
    data = data[:198]
    linear, square = (data.k - 2) / np.sqrt(132), (3 * (data.k - 2) ** 2 - 2) / np.sqrt(396)
    expected = fit_q(data.assign(u=linear, v=square), "y ~ u + v + A2").stage(2).params
    assert_close(fit_q(data, "y ~ poly(k, 2) + A2").stage(2).params, expected)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        *[(name, name) for name in ("bmi.base", "age.T", "class", "C", "I", "np", "log", "größe")],
        ("body mass (kg/m^2)", "`body mass (kg/m^2)`"),
        ("a ~ b", "Q('a ~ b')"),
    ],
)
def test_awkward_column_names(data, name, written):
    formula = "y ~ C(k) + log(age) + I({0}^2) + A2 * {0}"
    fit = fit_q(data.rename(columns={"mid": name}), formula.format(written))
    assert_close(all_q_values(fit), all_q_values(fit_q(data, formula.format("mid"))))
    assert f"A2:{name}" in fit.stage(2).params


def test_an_earlier_treatment_is_compared_by_its_labels(data):
    relabelled = data.assign(A1=data.A1.map({-1: 1, 1: 2}))
    formula = "y ~ A2 + I(score * (A1 == {}))"
    expected = all_q_values(fit_q(data, formula.format(-1)))
    assert_close(all_q_values(fit_q(relabelled, formula.format(1))), expected)


def test_a_bare_power_means_the_variable_and_warns(data):
    with pytest.warns(iq.IQLearnWarning, match=r"I\(age\^2\)"):
        fit = fit_q(data, "y ~ age^2 + A2")
    assert fit.stage(2).params.index.tolist() == ["Intercept", "age", "A2"]


def test_only_declared_functions_are_used(data):
    def squash(x):
        return np.tanh(x)

    with pytest.raises(ValueError, match=r"squash\(\) is not a known function.*functions="):
        fit_q(data, "y ~ A2 * squash(mid)")
    fit = fit_q(data, "y ~ A2 * squash(mid)", functions={"squash": squash})
    assert_close(all_q_values(fit), all_q_values(fit_q(data, "y ~ A2 * np.tanh(mid)")))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ns(age, 3)", r"Write cr\("),
        ("I(k %in% c(1, 2))", r"np\.isin"),
        ("splines::bs(age)", "without its package"),
        ("C(k, contr.sum)", "C.g, Sum"),
        ("factor(k, ordered=TRUE)", "takes only levels"),
        ("offset(age)", "into the outcome"),
        ("(1 | k)", "Random effects"),
        ("age group", "backticks"),
        ("log(age", "never closed"),
        ("age +", "cannot be read"),
        ("age.T", "no column 'age.T'"),
        ("log(score)", r"log\(score\) is infinite or undefined in \d+ rows"),
        ("I(age - age.mean())", "depends on the other rows"),
        ("I(age > np.median(age))", "depends on the other rows"),
        ("I(A2 * mid)", "'A2' stands inside"),
        ("factor(A1)", "'A1' stands inside"),
        ("code", r"write factor\(code\)"),
        ("cr(age, df=4)", "constraints="),
    ],
)
def test_other_spellings_get_the_one_that_works(data, term, message):
    with pytest.raises(ValueError, match=message):
        fit_q(data, f"y ~ A2 + {term}")


def test_columns_and_names_are_those_of_patsy(data):
    terms = "C(k) * C(female) + C(k):bs(age, df=3) + C(female, Sum):score + A1:mid"
    ours = fit_q(data, f"y ~ {terms} + A2").stage(2).params
    expected = smf.ols(f"y ~ {terms} + A2", data).fit().params
    assert_close(ours, expected[ours.index], 1e-7)


def test_ifelse_needs_only_the_branch_taken(data):
    dose = data.score.where((data.k == 1) & (data.index > 0))
    fit = fit_q(data.assign(dose=dose), "y ~ A2 * ifelse(k == 1 & age > 0, dose, 0)")
    expected = fit_q(data.assign(z=dose.where(data.k == 1, 0)), "y ~ A2 * z")
    assert fit.stage(2).nobs == len(data) - 1
    assert_close(all_q_values(fit, data.assign(dose=dose)), all_q_values(expected))


def test_a_spline_goes_on_as_a_straight_line(data):
    fit = fit_q(data, "y ~ bs(mid, df=5) + A2")
    edge = data.mid.max()
    values = fit.predict(data[:4].assign(mid=[edge - 1e-3, edge, edge + 1, edge + 2]), stage=2)[1]
    assert_close(np.diff(values)[1:], np.diff(values)[0] / 1e-3, 0.01)
