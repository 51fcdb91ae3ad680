"""The value of a policy in a trial. It needs no learner."""
