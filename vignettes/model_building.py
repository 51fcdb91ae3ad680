"""
Improving a model
=================

Start from a poor model and improve it, one check at a time."""

from pathlib import Path

import pandas as pd

import iqlearn as iq

pd.set_option("display.max_colwidth", None, "display.width", 160, "display.max_columns", None)
trial = iq.load_dataset("weight_loss")


def show(step: str, fit: iq.IQLearningResults) -> iq.IQLearningResults:
    flagged = fit.checks().query("flagged")[["pvalue", "try"]]
    print(f"\n{step}", flagged.round(4) if len(flagged) else "No check is flagged.", sep="\n")
    return fit


model = iq.IQLearning(
    "y ~ month4_BMI + A2 * month4_BMI",
    trial,
    treatments=("A1", "A2"),
    main="~ gender + baseline_BMI + A1 * parent_BMI",
    contrast_variance="~ 1",
    density="normal",
)
# Stage 2 omits baseline terms, so its residuals are carried back.
poor = show("1. A first try", model.fit())

# Stage 1 builds on what stage 2 passes back, so mend stage 2 first.
fuller = show(
    "2. With the baseline terms at stage 2", poor.update(formula="~ . + gender + A2 * parent_BMI")
)

# The contrast varies more after one first treatment than the other.
better = show("3. With a variance for each arm", fuller.update(contrast_variance="~ A1"))

# Does more flexibility pay? Let held-out patients decide.
curved = better.update(contrast_mean="~ A1 * bs(parent_BMI, df=4) + baseline_BMI")
print(iq.compare({"poor": poor, "fuller": fuller, "better": better, "curved": curved}))
print("\nThe most influential patients", better.influence().head(3).round(3), sep="\n")

# With the spread modelled, the regime can aim at the probability of losing 5% in place of the mean.
aimed = better.update(target=iq.Threshold(5), main_variance="~ A1", density="empirical")
print(aimed.value().summary())

folder = Path("figures")
folder.mkdir(exist_ok=True)
regimes = {"Learned": None, "Always CD": ("CD", "CD"), "Always MR": ("MR", "MR")}
aimed.plot_distribution(regimes).savefig(folder / "distribution.png", dpi=150)
better.report(folder / "report.html", title="Weight-loss trial (simulated)")
