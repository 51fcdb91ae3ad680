"""
Quick start
===========

Learn a two-stage regime from a simulated weight-loss trial, check it and use it."""

from pathlib import Path

import pandas as pd

import iqlearn as iq

trial = iq.load_dataset("weight_loss")

fit = iq.IQLearning(
    "y ~ gender + baseline_BMI + A1 * parent_BMI + A2 * (parent_BMI + month4_BMI)",
    trial,
    treatments=("A1", "A2"),
    main="~ gender + baseline_BMI + A1 * parent_BMI",
    contrast_variance="~ A1",
).fit()
print(fit.summary())

patients = pd.DataFrame(
    {"gender": ["female", "male"], "parent_BMI": [25.0, 41.0], "baseline_BMI": [34.0, 38.0]},
    index=["patient 1", "patient 2"],
)
print("\nExpected per cent of BMI lost under each first treatment, and the recommendation:")
print(fit.predict(patients).round(2).assign(recommended=fit.recommend(patients)))

at_month4 = patients.assign(A1=fit.recommend(patients), month4_BMI=[31.0, 39.0])
print("\nThe same at month 4, for the second treatment:")
print(
    fit.predict(at_month4, stage=2).round(2).assign(recommended=fit.recommend(at_month4, stage=2))
)

figures = {
    "diagnostics": fit.plot_diagnostics(),
    "density": fit.plot_density(),
    "contrast": fit.stage2.plot_contrast("baseline_BMI", by="A1"),
    "rule_stage1": fit.plot_rule("parent_BMI"),
    "rule_stage2": fit.plot_rule("month4_BMI", stage=2),
}
folder = Path("figures")
folder.mkdir(exist_ok=True)
for name, figure in figures.items():
    figure.savefig(folder / f"{name}.png", dpi=150)
print(f"\nSaved {len(figures)} plots in {folder.resolve()}")
