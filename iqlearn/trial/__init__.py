"""A trial's treatments, eligibility, outcomes, assignment and dropout."""
