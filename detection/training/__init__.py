"""Training: `configuration.py` resolves the options, `start.py` builds the first checkpoint, `trainer.py` trains it."""
