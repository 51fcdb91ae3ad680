"""Learning a regime: Q-learning, and the intervals, checks and views of any learner."""
