"""The roles of IQ-learning's stage-1 regressions. Those of a contrast have one for each arm."""

from iqlearn.evaluation.q_functions import Key

MAIN = Key("main")
MAIN_VARIANCE = Key("main variance")
INELIGIBLE = Key("ineligible")
ELIGIBILITY = Key("eligibility")
CONTRAST_MEAN = "contrast mean"
CONTRAST_VARIANCE = "contrast variance"
