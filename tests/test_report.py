import re
import runpy
from pathlib import Path

import designs
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import fit_iq, fit_q, learn_q, lettered_trial

import iqlearn as iq
from iqlearn.regimes.regime_results import record_of
from iqlearn.regimes.words import exact_rule, simple_rule


def test_the_page_is_self_contained_and_holds_no_patient_rows(tmp_path):
    data = designs.Responders(dropout=True).sample(150, 0)
    data = data.assign(A1=data.A1.map({-1: "<script>$a", 1: "b"})).rename(index="ID-{}".format)
    fit = iq.IQLearning(designs.STAGE2, data, main=designs.STAGE1, **designs.OPTIONS).fit()
    fit.report(tmp_path / "report.html", title="<i>Trial")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"<script|<i>|<link|ID-\d|src=\"(?!data:)", page)
    assert "&lt;script&gt;$a" in page
    assert f"{fit.value().estimate:.4f}" in page
    assert page.count("<img") >= 5
    assert not plt.get_fignums()


@pytest.mark.parametrize("maximize", [True, False])
def test_the_exact_rule_is_the_recommendation(trial, maximize):
    trial = trial.assign(year=2015 + trial.mid, square=(2015 + trial.mid) ** 2)
    fit = fit_q(trial, "y ~ A1 + A2 * (year + square)", maximize=maximize)
    total, bound = re.match(
        r"Give 1 when (.*) is above (\S+);", exact_rule(record_of(fit).stages[1])
    ).groups()
    assert (
        np.where(trial.eval(total.replace("×", "*")) > float(bound), 1, -1)
        == fit.recommend(stage=2)
    ).all()


def test_the_simple_rule_counts_the_patients_that_it_describes(trial):
    fit = fit_iq(trial)
    groups, _, _ = simple_rule(record_of(fit).stages[1])
    assert groups.number.sum() == len(trial)
    for text, group in groups.iterrows():
        words = re.sub(r"(\w+) (is above \S+) but", r"\1 \2 and \1 is", text)
        members = trial.eval(
            words.replace("is at most", "<=").replace("is above", ">").replace(" is ", " == ")
        )
        assert members.sum() == group.number
        assert (fit.recommend(stage=2)[members] == group.recommended).mean() == group[
            "share given it"
        ]


def test_the_vignette_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(iq.IQLearnWarning, match="carried back"):
        runpy.run_path(str(Path(__file__).parents[1] / "vignettes/model_building.py"))
    assert "Comparison of fits" in capsys.readouterr().out
    assert (tmp_path / "figures/report.html").exists()


def test_a_page_for_three_stages(tmp_path):
    fit = iq.QLearning(data=designs.three_stages(200, 0), **designs.THREE_STAGES).fit()
    fit.report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<h2>Stage") == 3


def test_a_page_for_terms_that_take_gaps_codes_and_offsets(tmp_path):
    data = lettered_trial(150).assign(lab=lambda d: d.e.where(d.index % 3 > 0))
    data["s"] = data.s.mask(data.index < 4, 999)
    common = "offset(x) + A1 * cut(x, 3) + is.na(lab)"
    fit = learn_q(data, f"~ {common}", f"y ~ {common} + A2 * ifelse(s == 999, NA, s)")
    fit.report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<h2>Stage") == 2
