"""The page pool, and the radix tree that lets requests share its pages.

A page is free, cached (in the tree, held by nobody) or in use; the three always sum to the pool. Each node is one page.
Only full pages are shared. A request's last, partial page may end a branch, to be copied from.
"""

import bisect
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from headrace.engine.step import Ints


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    key: bytes  # the page's tokens
    page: int
    holders: int = 0
    children: dict[bytes, "Node"] = field(default_factory=dict)
    ordered_keys: list[bytes] = field(default_factory=list)


class RadixCache:
    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        # A stack, lowest on top: memory that the system commits lazily is touched no sooner than it must be.
        self._free = list(range(pages - 1, -1, -1))
        # Oldest first. Paths are released leaf first, so a node always stands before its parent.
        self._cached: OrderedDict[Node, None] = OrderedDict()
        self._roots: dict[Hashable, Node] = {}
        self._namespaces: dict[Node, Hashable] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def cached_pages(self) -> int:
        return len(self._cached)

    @property
    def available_pages(self) -> int:
        return len(self._free) + len(self._cached)

    def key(self, tokens: Ints, page_index: int) -> bytes:
        return tokens[page_index * self.page_size : (page_index + 1) * self.page_size].tobytes()

    def match(self, namespace: Hashable, tokens: Ints) -> list[Node]:
        """The longest path of full pages that `tokens` starts with. Nothing is held."""
        path: list[Node] = []
        node = self._roots.get(namespace)
        while node and len(path) < len(tokens) // self.page_size:
            if node := node.children.get(self.key(tokens, len(path))):
                path.append(node)
        return path

    def match_tail(self, namespace: Hashable, path: list[Node], tokens: Ints) -> tuple[int, int]:
        """The page after `path` that shares most tokens with what is left, and how many (perhaps none)."""
        parent = path[-1] if path else self._roots.get(namespace)
        best = 0, 0
        if parent:
            key = self.key(tokens, len(path))
            # In sorted order, the longest common prefix is with a neighbour.
            place = bisect.bisect_left(parent.ordered_keys, key)
            for other in parent.ordered_keys[max(place - 1, 0) : place + 1]:
                if (shared := _shared_tokens(key, other)) > best[1]:
                    best = parent.children[other].page, shared
        return best

    def hold(self, path: list[Node]) -> None:
        for node in path:
            node.holders += 1
            self._cached.pop(node, None)

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.holders -= 1
            if not node.holders:
                self._cached[node] = None

    def publish(self, namespace: Hashable, path: list[Node], key: bytes, page: int) -> int:
        """Give the tree a computed page that extends a held path, and return the page to use in its place."""
        parent = path[-1] if path else self._root(namespace)
        node = parent.children.get(key)
        if node:
            self._free.append(page)
        else:
            node = parent.children[key] = Node(parent, key, page)
            bisect.insort(parent.ordered_keys, key)
        self.hold([node])
        path.append(node)
        return node.page

    def allocate(self, count: int) -> list[int]:
        """Take `count` of the available pages, evicting the least recently used if the free ones run out."""
        while len(self._free) < count:
            self._evict()
        return [self._free.pop() for _ in range(count)]

    def free(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))

    def flush(self) -> None:
        while self._cached:
            self._evict()

    def _root(self, namespace: Hashable) -> Node:
        if namespace not in self._roots:
            root = self._roots[namespace] = Node(None, b"", -1)
            self._namespaces[root] = namespace
        return self._roots[namespace]

    def _evict(self) -> None:
        node, _ = self._cached.popitem(last=False)
        parent = node.parent
        assert parent and not node.children
        del parent.children[node.key]
        del parent.ordered_keys[bisect.bisect_left(parent.ordered_keys, node.key)]
        if not parent.parent and not parent.children:
            del self._roots[self._namespaces.pop(parent)]
        self._free.append(node.page)


def _shared_tokens(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second)) // 4
    same = np.frombuffer(first, np.int32, length) == np.frombuffer(second, np.int32, length)
    return length if same.all() else int(same.argmin())
