"""Growing trees of guesses, and learning from what came true. The device waits for both, so they are compiled.

Only the compiler's process imports this. A path of guesses is written in the free space after a row's known tokens.
"""

from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, kernel, stack
from headrace.backends.cpu.kernels.sampler import wait_of
from headrace.drafts.layout import (
    ADVICE,
    GRADES,
    LEVELS,
    LOOKUP,
    ORDERS,
    RECORD_WORDS,
    RECORDS,
    SOURCES,
    TABLE,
    WIDTH,
)
from headrace.engine.step import MAX_TREE_NODES as NODES

_ORDER_BITS = sum(1 << order for order in ORDERS)
_REJECTED_ORDERS = 3  # a longer context that holds a wrong guess will not come again
_EVEN_ORDER = 5  # of a context after which the drawn token counts as much as the model's chances
_LONGEST_MATCH, _SHORT_MATCHES, _SCAN_BLOCK = 32, 32, 64
_SHARPNESS, _ADVICE_SHARPNESS = 1.5, 4.0  # a greedy model takes its best guess more often than its chance says
_STRAY = 1e-3  # the share of any one token in what a source leaves unnamed
_SUREST = 0.995
_COPYING, _COPYING_RATE = 0.7, 0.1
_MEMORY, _RECORD_MEMORY, _TRACK_MEMORY = 400.0, 12.0, 60.0  # observations
_CHILDREN = 2 * WIDTH

_offer_tokens, _offer_chances = stack(np.int32, SOURCES * WIDTH), stack(np.float32, SOURCES * WIDTH)
_grades, _sums = stack(np.int64, SOURCES), stack(np.float64, SOURCES + 1)
_bud_words, _bud_chances = stack(np.int32, 2 * NODES * _CHILDREN), stack(np.float32, NODES * _CHILDREN)
_blend_tokens, _blend_chances = stack(np.int32, SOURCES * WIDTH), stack(np.float32, SOURCES * WIDTH)


class Shared(NamedTuple):
    # The engine's rows
    history: Pointer
    history_width: int
    known: Pointer
    salts: Pointer
    stop_ids: Pointer
    stop_width: int
    # What has been learned
    records: Pointer
    record_floats: Pointer  # the same memory
    table_tokens: Pointer  # [vocabulary, WIDTH]
    table_chances: Pointer
    # Each begins [kinds, copying or not], and ends with 2: how often it was right, of how often it might have been
    trust: Pointer  # [sources, grades]
    track_records: Pointer  # [advised or not, levels]
    copied_shares: Pointer  # [rows]: how much of late a lookup would have got right
    first_source: int
    end_source: int  # of those that are not advice
    # For each tree
    trees: int
    rows: Pointer
    roots: Pointer  # known tokens when it was grown
    kinds: Pointer
    temperatures: Pointer
    keys: Pointer  # [trees, NODES]: of the sampler's noise, by depth
    rooms: Pointer  # the most guesses
    depths: Pointer  # the greatest depth
    # The nodes that a draft model has read, each [trees, NODES], and its advice after them
    read_counts: Pointer
    read_tokens: Pointer
    read_parents: Pointer
    advice_tokens: Pointer
    advice_logprobs: Pointer
    advice_width: int
    # The trees, each [trees, NODES], likeliest nodes first
    floor: float
    counts: Pointer
    tokens: Pointer
    parents: Pointer
    ancestors: Pointer
    chances: Pointer
    doubts: Pointer  # the chance of reaching a node, and then not going on to its likeliest guess
    places: Pointer  # among the nodes that were read, or -1
    # The step that checked them, each [logit rows]
    logit_rows: int
    owners: Pointer
    positions: Pointer
    row_tokens: Pointer
    row_parents: Pointer
    drawn: Pointer
    top_width: int
    top_tokens: Pointer
    top_logprobs: Pointer
    forced: Pointer  # [trees]: how many of the new tokens a grammar forced


@kernel
def grow(item: int, thread: int, a: Shared) -> None:
    """Best first: the likeliest bud becomes a node, and its own guesses become buds."""
    buds, bud_chances = _bud_words(), _bud_chances()  # a token and its parent
    for tree in range(a.trees):
        at, text, root = tree * NODES, a.history + a.rows[tree] * a.history_width, a.roots[tree]
        a.tokens[at], a.parents[at], a.ancestors[at], a.chances[at] = text[root - 1], -1, 1, 1
        a.places[at], node, count = 0 if a.read_counts[tree] else -1, 0, 0
        while True:
            depth, first_bud, a.doubts[at + node] = _write_path(a, at, node, text + root), count, 0
            if node < a.rooms[tree] and depth < a.depths[tree] and not (node and _stops(a, tree, a.tokens[at + node])):
                count = _bud(a, tree, node, text, root + depth, buds, bud_chances, count)
                a.doubts[at + node] = a.chances[at + node] - (bud_chances[first_bud] if count > first_bud else 0)
            best = _likeliest(bud_chances, count)
            if best < 0 or node == a.rooms[tree]:
                break
            node, token, parent = node + 1, buds[2 * best], buds[2 * best + 1]
            a.tokens[at + node], a.parents[at + node], a.chances[at + node] = token, parent, bud_chances[best]
            a.ancestors[at + node] = a.ancestors[at + parent] | np.uint64(1) << np.uint64(node)
            a.places[at + node], bud_chances[best] = _read_child(a, tree, a.places[at + parent], token), 0
        a.counts[tree] = node


@kernel
def _stops(a: Shared, tree: int, token: int) -> bool:
    found = False
    for i in range(a.stop_width):
        found |= a.stop_ids[a.rows[tree] * a.stop_width + i] == token
    return found


@kernel
def _write_path(a: Shared, at: int, node: int, out: Pointer) -> int:
    depth = 0
    for other in range(1, node + 1):
        if a.ancestors[at + node] >> np.uint64(other) & np.uint64(1):
            out[depth] = a.tokens[at + other]
            depth += 1
    return depth


@kernel
def _likeliest(chances: Pointer, count: int) -> int:
    best, chance = -1, np.float32(0)
    for i in range(count):
        if chances[i] > chance:
            best, chance = i, chances[i]
    return best


@kernel
def _read_child(a: Shared, tree: int, place: int, token: int) -> int:
    for other in range(place + 1, a.read_counts[tree] if place >= 0 else 0):
        if a.read_parents[tree * NODES + other] == place and a.read_tokens[tree * NODES + other] == token:
            return other
    return -1


@kernel
def _bud(
    a: Shared, tree: int, node: int, text: Pointer, end: int, buds: Pointer, bud_chances: Pointer, count: int
) -> int:
    offered, chances, grades = _offer_tokens(), _offer_chances(), _grades()
    _ask_sources(a, tree, text, end, a.places[tree * NODES + node], offered, chances, grades)
    tokens, blend = _blend_tokens(), _blend_chances()
    size, left = _mix(a, tree, offered, chances, grades, tokens, blend), 1.0
    for _ in range(_CHILDREN):
        best = _likeliest(blend, size)
        if best < 0:
            break
        record = _track_record(a, tree, grades, blend[best])
        chance = min(blend[best] * record[0] / record[1], left, _SUREST)
        if chance * a.chances[tree * NODES + node] <= a.floor:
            break
        buds[2 * count], buds[2 * count + 1] = tokens[best], node
        bud_chances[count] = chance * a.chances[tree * NODES + node]
        blend[best], count, left = 0, count + 1, left - chance
    return count


@kernel
def _mix(
    a: Shared, tree: int, offered: Pointer, chances: Pointer, grades: Pointer, tokens: Pointer, blend: Pointer
) -> int:
    """The sources' offers as one list. Returns its size."""
    size, left = 0, 1.0
    for source in range(SOURCES - 1, -1, -1):
        if grades[source] >= 0:
            trust = _trust(a, tree, source, grades[source])
            share = left * trust[0] / trust[1]
            left -= share
            for i in range(source * WIDTH, (source + 1) * WIDTH):
                size = _add(tokens, blend, size, SOURCES * WIDTH, offered[i], share * chances[i])
    return size


@kernel
def _track_record(a: Shared, tree: int, grades: Pointer, chance: float) -> Pointer:
    level = min(int(np.sqrt(chance) * LEVELS), LEVELS - 1)
    case = (a.kinds[tree] * 2 + _is_copying(a, tree)) * 2 + (grades[ADVICE] >= 0)
    return a.track_records + (case * LEVELS + level) * 2


@kernel
def _add(tokens: Pointer, chances: Pointer, size: int, most: int, token: int, chance: float) -> int:
    """To a short list, in place of its least likely entry if it is full. Returns its new size."""
    if not chance > 0:
        return size
    least = 0
    for i in range(size):
        if tokens[i] == token:
            chances[i] += chance
            return size
        least = i if chances[i] < chances[least] else least
    if size < most:
        tokens[size], chances[size] = token, chance
        return size + 1
    if chance > chances[least]:
        tokens[least], chances[least] = token, chance
    return size


@kernel
def _trust(a: Shared, tree: int, source: int, grade: int) -> Pointer:
    case = a.kinds[tree] * 2 + (source >= LOOKUP and _is_copying(a, tree))
    return a.trust + ((case * SOURCES + source) * GRADES + grade) * 2


@kernel
def _is_copying(a: Shared, tree: int) -> bool:
    """A match of the same length is worth far more in a reply that is mostly a copy."""
    return a.copied_shares[a.rows[tree]] > _COPYING


@kernel
def _ask_sources(
    a: Shared, tree: int, text: Pointer, end: int, place: int, tokens: Pointer, chances: Pointer, grades: Pointer
) -> None:
    """What each would bet follows `text[:end]`. One with nothing to say has the grade -1."""
    for source in range(SOURCES):
        grades[source] = -1
    if a.first_source <= TABLE < a.end_source:
        _copy(a.table_tokens + text[end - 1] * WIDTH, a.table_chances + text[end - 1] * WIDTH, tokens, chances)
        grades[TABLE] = 0 if chances[0] > 0 else -1
    key, source = a.salts[a.rows[tree]], TABLE
    for length in range(1, min(ORDERS[-1], end) + 1):
        key = _extend(key, text[end - length])
        if _ORDER_BITS >> length & 1:
            source, record = source + 1, _record(key)
            if a.first_source <= source < a.end_source and a.records[record] == _check(key):
                own = source * WIDTH
                _copy(a.records + record + 2, a.record_floats + record + 2 + WIDTH, tokens + own, chances + own)
                grades[source] = _grade(int(a.record_floats[record + 1]))
    if a.first_source <= LOOKUP < a.end_source:
        grades[LOOKUP] = _look_up(text, end, tokens + LOOKUP * WIDTH, chances + LOOKUP * WIDTH)
    if place >= 0:
        grades[ADVICE], own = min(grades[LOOKUP] + 1, GRADES - 1), (tree * NODES + place) * WIDTH
        for i in range(WIDTH):
            chance = np.exp(a.advice_logprobs[own + i])
            tokens[ADVICE * WIDTH + i] = a.advice_tokens[own + i]
            chances[ADVICE * WIDTH + i] = chance if i < a.advice_width and chance > 0 else 0
    key = a.keys[tree * NODES + end - a.roots[tree]]
    for source in range(SOURCES):
        if grades[source] >= 0 and source != LOOKUP:
            sharpness = _ADVICE_SHARPNESS if source == ADVICE else _SHARPNESS
            _as_drawn(tokens + source * WIDTH, chances + source * WIDTH, a.temperatures[tree], sharpness, key)


@kernel
def _copy(tokens: Pointer, chances: Pointer, out_tokens: Pointer, out_chances: Pointer) -> None:
    for i in range(WIDTH):
        out_tokens[i], out_chances[i] = tokens[i], chances[i]


@kernel
def _grade(count: int) -> int:
    """0 to 2 for 1 to 3, and then one more for each half as much again."""
    return min(count - 1 if count < 4 else int(np.log(count / 4) / np.log(1.5)) + 3, GRADES - 1)


@kernel
def _as_drawn(tokens: Pointer, chances: Pointer, temperature: float, sharpness: float, key: Any) -> None:
    """From the model's probabilities to the chance that each is drawn, at this temperature and with this noise."""
    power = min(1 / temperature, sharpness) if temperature > 0 else sharpness
    rest, least, total = 1.0, 1.0, 1e-30
    for i in range(WIDTH):
        if chances[i] > 0:
            rest, least = rest - chances[i], min(least, chances[i])
            chances[i] = chances[i] ** power
            total += chances[i]
    total += max(rest, 0) * (least / 2) ** (power - 1)
    drawn = 0.0
    for i in range(WIDTH):
        chances[i] /= total
        if temperature > 0 and chances[i] > 0:  # it wins if no other token's wait is shorter than its own
            chances[i] = np.exp(-wait_of(tokens[i], key) * power * temperature * (1 / chances[i] - 1))
        drawn += chances[i]
    for i in range(WIDTH):
        chances[i] /= max(drawn, 1)


@kernel
def _look_up(text: Pointer, end: int, tokens: Pointer, chances: Pointer) -> int:
    """What followed the longest earlier matches of the text's end. Returns their grade."""
    last, before, longest, size, votes, tried = text[end - 1], text[max(end - 2, 0)], 1, 0, 0.0, 0
    for block in range((end - 2) // _SCAN_BLOCK, -1, -1):
        first, stop, found = max(block * _SCAN_BLOCK, 1), min((block + 1) * _SCAN_BLOCK, end - 1), np.int32(0)
        wants_pairs = longest > 1 or tried >= _SHORT_MATCHES
        for i in range(first, stop):  # which vectorises
            found |= np.int32((text[i] == last) & ((text[i - 1] == before) | (not wants_pairs)))
        for i in range(stop - 1 if found else -1, block * _SCAN_BLOCK - 1, -1):
            length = 0
            while length < min(_LONGEST_MATCH, i + 1) and text[i - length] == text[end - 1 - length]:
                length += 1
            if length > longest:
                longest, size, votes = length, 0, 0.0
            if length == longest:
                size, votes, tried = (
                    _add(tokens, chances, size, WIDTH, text[i + 1], 1 / (1 + votes)),
                    votes + 1 / (1 + votes),
                    tried + 1,
                )
        if longest == _LONGEST_MATCH or (tried > 16 * _SHORT_MATCHES):
            break
    for i in range(WIDTH):
        chances[i] = chances[i] / votes if i < size else 0
    return _grade(longest) if size else -1


@kernel
def _extend(key: Any, token: int) -> Any:
    key = (key ^ np.uint64(token)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return key ^ key >> np.uint64(29)


@kernel
def _record(key: Any) -> int:
    return int(np.int64(key % np.uint64(RECORDS))) * RECORD_WORDS


@kernel
def _check(key: Any) -> Any:
    return np.int32(key >> np.uint64(32) | np.uint64(1))


@kernel
def learn(item: int, thread: int, a: Shared) -> None:
    for tree in range(a.trees):
        text, place = a.history + a.rows[tree] * a.history_width, 0 if a.read_counts[tree] else -1
        drawn_end = a.known[a.rows[tree]] - a.forced[tree]
        for end in range(a.roots[tree], drawn_end):
            # A right guess is of no use where forced tokens follow it.
            _weigh_sources(a, tree, text, end, place, -1 if a.forced[tree] and end == drawn_end - 1 else text[end])
            place = _read_child(a, tree, place, text[end])
    for row in range(a.logit_rows):
        _remember(a, row)


@kernel
def _weigh_sources(a: Shared, tree: int, text: Pointer, end: int, place: int, truth: int) -> None:
    """Add to the track records, and take a step of expectation-maximisation. Neither needs a guess to be checked."""
    tokens, chances, grades, credit = _offer_tokens(), _offer_chances(), _grades(), _sums()
    _ask_sources(a, tree, text, end, place, tokens, chances, grades)
    mixed, blend = _blend_tokens(), _blend_chances()
    for i in range(_mix(a, tree, tokens, chances, grades, mixed, blend)):
        record, fading = _track_record(a, tree, grades, blend[i]), 1 - blend[i] / _TRACK_MEMORY
        record[0], record[1] = record[0] * fading + (mixed[i] == truth), record[1] * fading + blend[i]
    left, total = 1.0, 0.0
    for source in range(SOURCES - 1, -1, -1):
        if grades[source] >= 0:
            trust, chance, named = _trust(a, tree, source, grades[source]), 0.0, 0.0
            for i in range(source * WIDTH, (source + 1) * WIDTH):
                chance, named = chance + chances[i] * (tokens[i] == truth), named + chances[i]
            share = left * trust[0] / trust[1]
            credit[source] = share * (chance + max(1 - named, 0) * _STRAY)
            left, total = left - share, total + credit[source]
    total, reached = total + left * _STRAY + 1e-30, left * _STRAY
    for source in range(SOURCES):
        if grades[source] >= 0:
            trust = _trust(a, tree, source, grades[source])
            reached += credit[source]
            fading = 1 - reached / total / _MEMORY
            # Neither 0 nor 1 could ever be left again.
            right = min(max(credit[source], 0.002 * reached), 0.998 * reached)
            trust[0], trust[1] = trust[0] * fading + right / total, trust[1] * fading + reached / total
    was_copied = grades[LOOKUP] >= 0 and tokens[LOOKUP * WIDTH + _likeliest(chances + LOOKUP * WIDTH, WIDTH)] == truth
    a.copied_shares[a.rows[tree]] += (was_copied - a.copied_shares[a.rows[tree]]) * _COPYING_RATE


@kernel
def _remember(a: Shared, row: int) -> None:
    """Blend a logit row's best guesses into the records of its last few tokens."""
    text, position = a.history + a.owners[row] * a.history_width, a.positions[row]
    key, node, is_true = a.salts[a.owners[row]], row, position < a.known[a.owners[row]]
    for length in range(1, min(ORDERS[-1], position + 1) + 1 if a.drawn[row] >= 0 else 0):
        token = text[position + 1 - length] if node < 0 else a.row_tokens[node]
        is_true = is_true and token == text[position + 1 - length]
        key, node = _extend(key, token), -1 if node < 0 else a.row_parents[node]
        if _ORDER_BITS >> length & 1 and (is_true or length <= _REJECTED_ORDERS):
            _blend(a, row, key, length / (length + _EVEN_ORDER) if a.top_width else 1.0)


@kernel
def _blend(a: Shared, row: int, key: Any, drawn_share: float) -> None:
    record = _record(key)
    tokens, chances = a.records + record + 2, a.record_floats + record + 2 + WIDTH
    count = min(a.record_floats[record + 1] + 1, _RECORD_MEMORY) if a.records[record] == _check(key) else 1.0
    a.records[record], a.record_floats[record + 1] = _check(key), count
    for i in range(WIDTH):
        chances[i] *= 1 - 1 / count
    for i in range(row * a.top_width, row * a.top_width + min(a.top_width, WIDTH)):
        _add(tokens, chances, WIDTH, WIDTH, a.top_tokens[i], np.exp(a.top_logprobs[i]) * (1 - drawn_share) / count)
    _add(tokens, chances, WIDTH, WIDTH, a.drawn[row], drawn_share / count)
