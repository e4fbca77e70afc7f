"""Says why a call failed, and gives a fix only when an experiment proves it."""
