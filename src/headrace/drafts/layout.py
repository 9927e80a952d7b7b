"""The sizes that the host and the kernels share.

A source says which tokens may follow a node. Sources are blended in order, each taking its weight's share from those
before it: the model's guesses after the last token alone, what it has guessed after the same last few tokens, the
longest match in the request itself, and a draft model's advice.
"""

WIDTH = 7  # guesses of one source; with their chances, a key and a count, they fill a cache line
RECORD_WORDS = 16
RECORDS = 1 << 18
ORDERS = 1, 2, 3, 5, 9  # the numbers of last tokens that guesses are remembered by
TABLE, LOOKUP, ADVICE, SOURCES = 0, len(ORDERS) + 1, len(ORDERS) + 2, len(ORDERS) + 3
GRADES = 8  # of each source, by how often its context has been seen or how long the match is
LEVELS = 12  # of a blended chance, each of which is corrected by how such guesses have fared
# Requests of each mix of these have weights of their own.
SAMPLED, GUIDED, ADAPTED, KINDS = 1, 2, 4, 8
