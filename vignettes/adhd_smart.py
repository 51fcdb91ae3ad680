"""
A SMART, from table to paper
============================

From the raw table of a SMART to the tables and figures of its report.

In this simulated trial only non-responders are randomised again, and some children drop out.
"""

from pathlib import Path

import iqlearn as iq

trial = iq.load_dataset("adhd")
print(trial.head())

# Responders have no adherence or second treatment. `eligible` says that this is by design.
fit = iq.IQLearning(
    "y ~ odd + severity + A1 * prior_medication + A2 * adherence",
    trial,
    treatments=("A1", "A2"),
    main="~ odd + severity + A1 * prior_medication",
    eligible={"A2": "R == 0"},
).fit()

print("\nTable 1: patient flow", fit.patient_flow(), sep="\n")

# The primary analysis compares the four regimes built into the design.
embedded = fit.embedded_regimes(propensity=0.5)
print("\nTable 2", embedded.summary(), sep="\n")

# The secondary analysis asks whether tailoring on more would do better.
print("\nTable 3", fit.summary(), sep="\n")
learned = fit.value(propensity=0.5)
gain = learned - embedded["therapy", "augment"]
print("\nTable 4", learned.summary(), gain.summary(), sep="\n")

folder = Path("figures")
folder.mkdir(exist_ok=True)
figures = {
    "flow": fit.plot_flow(),
    "embedded": embedded.plot(),
    "rule_stage1": fit.plot_rule("prior_medication"),
    "rule_stage2": fit.plot_rule("adherence", stage=2),
}
for name, figure in figures.items():
    figure.savefig(folder / f"adhd_{name}.png", dpi=150)
tables = embedded.summary(), fit.summary(), learned.summary(), gain.summary()
(folder / "adhd_tables.tex").write_text("\n\n".join(table.as_latex() for table in tables))
