"""Data as users bring it: the clean result, or an error that names the cause."""

import io
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from helpers import STAGE1, STAGE2, all_q_values, assert_close, fit_iq, fit_q, random_trial

FORMULA = STAGE2 + " + I(age^2) + site + smoker"


@pytest.fixture
def data():
    trial = random_trial(0, gaps=True)
    site = pd.Series(np.resize(["north", "south", "west"], len(trial))).mask(trial.index == 7)
    return trial.assign(site=site, smoker=trial.index % 5 == 0)


SAME_DATA = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "small integers": lambda d: d.astype({"age": "Int8", "female": "uint8", "A1": "int8"}),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(score=d.score.map(Decimal)),
    "categories": lambda d: d.astype({"site": "category", "A1": "category"}),
    "unused categories": lambda d: d.assign(
        site=pd.Categorical(d.site, ["east", "north", "south", "west"]),
        A2=pd.Categorical(d.A2, [-1, 0, 1]),
    ),
    "duplicate index": lambda d: d.set_axis(d.index % 3),
    "two-level index": lambda d: d.set_index(["site", "age"], drop=False),
    "treatments as digits": lambda d: d.astype({"A1": str, "A2": str}),
    "odd unused columns": lambda d: pd.concat([d, d.y.rename(0), d.y.rename(0)], axis=1).assign(
        C=np.inf, log=[[1]] * len(d), note=["a", "A "] * 80
    ),
}


@pytest.mark.parametrize("change", SAME_DATA)
def test_other_forms_give_the_clean_result(data, change):
    clean, messy = fit_iq(data, FORMULA), SAME_DATA[change](data)
    fit = fit_iq(messy, FORMULA)
    assert_close(all_q_values(fit), all_q_values(clean))
    assert_close(all_q_values(fit, messy), all_q_values(clean))
    assert fit.stage2.params.index.equals(clean.stage2.params.index)
    assert fit.recommend().index.equals(messy.index)


def test_wholly_empty_rows_change_nothing(trial):
    padded = trial.assign(female=trial.female == 1).reindex(range(-2, 203))
    fit = fit_iq(padded, missing="raise")
    assert_close(all_q_values(fit)[2:202], all_q_values(fit_iq(trial)))
    assert fit.predict().columns.tolist() == [-1, 1]
    assert fit.recommend().isna().sum() == 5


def test_categorical_order_sets_the_coding(trial):
    fit = fit_iq(trial.assign(A2=pd.Categorical(trial.A2, [1, -1])))
    assert_close(fit.stage2.params["A2"], -fit_iq(trial).stage2.params["A2"])
    assert "A2 is coded -1 for 1 and +1 for -1" in fit.stage2.summary().as_text()


def test_a_level_seen_only_on_a_dropped_row_is_no_term(data):
    data.loc[data.y.isna().idxmax(), "site"] = "east"
    assert "site[T.north]" not in fit_iq(data, FORMULA).stage2.params


def with_cells(data, name, cells):
    column = data[name].astype(object)
    column.iloc[: len(cells)] = cells
    return data.assign(**{name: column})


BAD_DATA = {
    "'site'.*case or spaces.*'North ', 'north'": lambda d: with_cells(d, "site", ["North "]),
    "'A1'.*case or spaces": lambda d: d.assign(A1=np.resize(["MR", "CD", "mr "], len(d))),
    r"Stage-2 model: 'mid' looks like numbers.*'\.' \(2 rows\)": lambda d: with_cells(
        d, "mid", [".", "."]
    ),
    "'score' looks like numbers.*,": lambda d: d.assign(
        score=d.score.astype(str).str.replace(".", ",")
    ),
    "'age' looks like numbers.*years": lambda d: d.assign(age=d.age.astype(str) + " years"),
    "'y' looks like numbers.*'<1'": lambda d: with_cells(d, "y", ["<1"]),
    "'site' holds ' ' in 1 row": lambda d: with_cells(d, "site", [" "]),
    r"'A1' looks like numbers.*'\.'": lambda d: with_cells(d, "A1", ["."]),
    "'mid' looks like numbers": lambda d: d.assign(mid=d.mid.map(str).astype("category")),
    "'A2' holds ''": lambda d: d.assign(A2=pd.Categorical(np.resize(["a", "b", ""], len(d)))),
    "'age' holds datetime": lambda d: d.assign(age=pd.to_datetime(d.age, unit="D")),
    "'A2' is missing in 30 rows.*eligible": lambda d: d.assign(
        A2=d.A2.mask(d.index < 30), y=d.score
    ),
    "'A2' is 0 exactly when 'smoker' is True.*eligible": lambda d: d.assign(A2=d.A2 * ~d.smoker),
    "'A1' is 1 in all 160 rows": lambda d: d.assign(A1=1),
    "only one patient has 'A1' equal to 11": lambda d: with_cells(d, "A1", [11]),
    "look alike: 'north', 'north.', 'ｎｏｒｔｈ'": lambda d: with_cells(
        d, "site", ["north.", "ｎｏｒｔｈ"]
    ),
    "check its sep=": lambda d: pd.read_csv(io.StringIO(d.to_csv(sep=";"))),
    "'A2' has 160 levels": lambda d: d.assign(A2=d.score),
    "none of the .* has 'A2' equal to 1": lambda d: d.assign(y=d.y.where(d.A2 < 0)),
    "'score' is collinear with 'Intercept', 'age'": lambda d: d.assign(score=d.age * 2 + 1),
    "'site' is 'x' in all": lambda d: d.assign(site="x"),
    "'y' is infinite in 1 row": lambda d: with_cells(d, "y", [np.inf]),
    "'mid' is infinite in 2 rows": lambda d: with_cells(d, "mid", [np.inf, -np.inf]),
    "too few rows: 10 rows used for 13 coefficients": lambda d: d.dropna()[:10],
    "no column 'score'. Did you mean 'Score '": lambda d: d.rename(columns={"score": "Score "}),
    "2 columns are named 'age'": lambda d: pd.concat([d, d.age], axis=1),
    "outcome 'y' holds labels": lambda d: d.assign(y=d.site),
    "outcome 'y' is the same": lambda d: d.assign(y=1.0),
    r"no row is left to fit \(.*mid missing": lambda d: d.assign(mid=np.nan),
}


@pytest.mark.parametrize("fit", [fit_iq, fit_q])
@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_named(data, fit, message):
    bad = BAD_DATA[message](data)
    before = bad.copy()
    with pytest.raises(ValueError, match=message):
        fit(bad, FORMULA)
    pd.testing.assert_frame_equal(bad, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "raise"}, r"'y' is missing in \d+ rows"),
        ({"missing": "omit"}, "missing must be one of 'drop', 'raise'"),
        ({"density": "nonpar"}, "density must be one of"),
        ({"maximize": "no"}, "maximize must be one of"),
        ({"treatments": ("A1", "A1")}, "twice"),
        ({"treatments": "A1"}, "needs two stages"),
        ({"treatments": ("A2", "A1")}, "Main-effect model: the formula uses 'A1'"),
        ({"formula": "y ~ mid + A1"}, "Stage-2 model: .* leaves out the treatment 'A2'"),
        ({"formula": "~ A2"}, "needs the outcome on its left"),
        ({"formula": "y ~ A2 * y"}, "uses 'y'"),
        ({"main": "~ age"}, "Main-effect model: .* leaves out the treatment 'A1'"),
        ({"main": "~ A1 + A2"}, "uses 'A2', which is not known"),
        ({"main": "~ A1 * ."}, "uses 'A2', 'y'"),
        ({"contrast_mean": "~ A1 * abs(y)"}, "Contrast-mean model: the formula uses 'y'"),
        ({"contrast_variance": "y ~ A1"}, "'y' cannot stand on the left"),
        ({"contrast_variance": "~ 0 + score"}, "needs an intercept"),
    ],
)
def test_bad_options_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit_iq(data, **options)


def test_an_id_as_a_factor_is_refused_before_the_memory_is_taken():
    trial = random_trial(0, size=50_000).assign(id=range(50_000))
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"limit is 2,000 .*'factor\(id\)' .* 50,000 levels"):
        fit_iq(trial, STAGE2 + " + factor(id)")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    with pytest.raises(ValueError, match=r"too few rows.*'factor\(id\)' .* 200 levels"):
        fit_iq(trial[:200], STAGE2 + " + factor(id)")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(site="east"), "'site' is 'east' in 3 rows, which the fit never saw"),
        (lambda d: d.assign(A1=0), "'A1' is 0 in 3 rows"),
        (lambda d: d.assign(mid="high"), "'mid' held numbers in the fit"),
        (lambda d: d.assign(smoker=2), "'smoker' held True and False"),
        (lambda d: d.drop(columns="mid"), "Stage-2 model: the data have no column 'mid'"),
    ],
)
def test_bad_new_patients_are_named(data, change, message):
    with pytest.raises(ValueError, match=message):
        fit_q(data, FORMULA).predict(change(data.dropna()[:3]), stage=2)


def test_a_gap_at_prediction_spoils_only_its_row(data):
    fit = fit_iq(data, main=STAGE1 + " + site")
    new = data.dropna()[:4][["age", "female", "score", "site"]]
    gappy = new.assign(site=pd.Categorical([new.site.iloc[0], None, *new.site[2:]]))
    assert fit.recommend(gappy).isna().tolist() == [False, True, False, False]
    assert_close(fit.predict(gappy).dropna(), fit.predict(new).iloc[[0, 2, 3]])
    assert fit.predict(new.assign(site=None)).isna().all(axis=None)
    assert fit.predict(new[:0]).shape == (0, 2)


def test_dummies_made_from_a_treatment_are_not_taken_for_responders(trial):
    trial["A2"] = np.resize(["a", "b", "c"], len(trial))
    with_dummies = trial.join(pd.get_dummies(trial.A2))
    assert_close(all_q_values(fit_q(with_dummies)), all_q_values(fit_q(trial)))
