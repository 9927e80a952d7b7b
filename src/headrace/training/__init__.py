"""`headrace train-draft`: an EAGLE-3 head, learned from the model's own answers."""
