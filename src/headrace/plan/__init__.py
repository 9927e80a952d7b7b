"""Sizes that follow from the model and the hardware, so that no flag is needed."""
