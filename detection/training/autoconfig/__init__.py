"""The plan: rules that choose the options which the user has not set. `planner.py` applies them in order."""
