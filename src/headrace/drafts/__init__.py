"""Speculation: sources of guesses, the trees that are grown from them, and the budget that takes what pays."""
