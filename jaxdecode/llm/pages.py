"""Handing out the pages of the cache, and finding those that hold a prefix already."""

import hashlib
import itertools
import struct
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxdecode.llm.saved_states import SavedStates


class Taken(NamedTuple):
    """A text's pages, and how many of its tokens they hold already.

    Attributes:
      states: where the recurrent state is saved before the other tokens, and is to be saved after
        each page of them. -1 is nowhere.
    """

    pages: list[int]
    cached: int
    states: list[int]


class Allocator:
    """Who uses each page, and which text it holds.

    A full page is known by a digest of all the tokens up to its end, as in vLLM. It stays known
    when its last user has gone, until it is the least recently used and another is needed.
    """

    def __init__(self, size: int) -> None:
        self.size, self.states = size, SavedStates()
        self._users: list[int] = []
        self._free: OrderedDict[int, None] = OrderedDict()  # The next to be used comes first.
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._ages: dict[int, int] = {}  # A page that became known later has a greater number.
        self._clock = itertools.count()

    @property
    def count(self) -> int:
        """How many pages there are."""
        return len(self._users)

    @property
    def free(self) -> int:
        """How many have no user."""
        return len(self._free)

    def grow(self, count: int) -> None:
        """Adds pages, up to so many."""
        added = range(self.count, count)
        self._users += [0] * len(added)
        self._free = OrderedDict.fromkeys([*added, *self._free])

    def take(self, tokens: Sequence[int], reusable: int, spare: int) -> Taken | None:
        """Pages for a text, which may hold up to `reusable` of its tokens already.

        It takes none unless `spare` pages would be left. The caller must write the other tokens
        before it reads any later text, since that may share them.
        """
        pages = self._holding(tokens[:reusable])
        parting = len(pages)
        while self.states.count and pages and self._digests[pages[-1]] not in self.states:
            pages.pop()
        known, revived = len(pages), sum(page in self._free for page in pages)
        if -(-len(tokens) // self.size) - known + revived + spare > self.free:
            return None
        for page in pages:
            self._use(page)
        self.extend(pages, len(tokens))
        self.remember(pages, tokens)
        states, wanted = [-1] * (len(pages) + 1), (known, parting, reusable // self.size)
        for end, digest in enumerate(self._digests_of(tokens) if self.states.count else (), 1):
            if end >= known:
                states[end] = self.states.place(digest, is_wanted=end in wanted)
        return Taken(pages, known * self.size, states[known:])

    def _holding(self, tokens: Sequence[int]) -> list[int]:
        """The known pages that a text starts with."""
        pages: list[int] = []
        for digest in self._digests_of(tokens):
            if (page := self._by_digest.get(digest)) is None:
                break
            # If the page before it was evicted and taken anew, this one is the older of the two.
            # A pass takes every page before a written one to be written too, so it is forgotten.
            if pages and self._ages[page] < self._ages[pages[-1]]:
                del self._by_digest[self._digests.pop(page)]
                break
            pages.append(page)
        return pages

    def extend(self, pages: list[int], tokens: int) -> bool:
        """Adds to a row's pages until they have room for so many tokens, if enough are free."""
        missing = -(-tokens // self.size) - len(pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            pages.append(page := next(iter(self._free)))
            self._use(page)
            if page in self._digests:
                del self._by_digest[self._digests.pop(page)]
        return True

    def remember(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        """Lets later texts share the pages that these tokens fill."""
        known = list(itertools.takewhile(bool, map(self._digests.get, pages)))
        digests = self._digests_of(tokens[len(known) * self.size :], *known[-1:])
        for page, digest in zip(pages[len(known) :], digests, strict=False):
            if self._by_digest.setdefault(digest, page) == page:
                self._digests[page], self._ages[page] = digest, next(self._clock)

    def release(self, pages: list[int]) -> None:
        """Empties a row's list. Its last pages will be used again first: fewer texts share them."""
        while pages:
            self._users[page := pages.pop()] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)

    def _use(self, page: int) -> None:
        self._users[page] += 1
        self._free.pop(page, None)

    def _digests_of(self, tokens: Sequence[int], digest: Any = b"") -> Iterator[bytes]:
        """One for each full page, after the page that has this digest."""
        for end in range(self.size, len(tokens) + 1, self.size):
            page = struct.pack(f"{self.size}i", *tokens[end - self.size : end])
            yield (digest := hashlib.sha256(digest + page).digest())
