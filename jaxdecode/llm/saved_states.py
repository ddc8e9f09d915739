"""Which prefixes have their recurrent state saved, so that another text can go on from them."""

from collections import OrderedDict


class SavedStates:
    """The places of the saved states, by the digest of each one's prefix.

    A state can take far more memory than a page, so there may be room for few. Those where texts
    are known to end or to part are kept longer than those that a prompt only passed through.

    Attributes:
      count: how many places there are. It is 0 for a model with no recurrent layer.
    """

    def __init__(self) -> None:
        self.count = 0
        self._free: list[int] = []
        self._passed: OrderedDict[bytes, int] = OrderedDict()  # The oldest comes first.
        self._wanted: OrderedDict[bytes, int] = OrderedDict()

    def grow(self, count: int) -> None:
        """Adds places, up to so many."""
        self._free += range(self.count, count)
        self.count = count

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._passed or digest in self._wanted

    def place(self, digest: bytes, is_wanted: bool) -> int:
        """Where a prefix's state is, or else where the caller must now save it."""
        is_wanted |= digest in self._wanted
        if digest in self:
            place = self._passed.pop(digest) if digest in self._passed else self._wanted.pop(digest)
        elif self._free:
            place = self._free.pop()
        else:
            has_its_share = 4 * len(self._passed) >= self.count
            place = (self._passed if has_its_share else self._wanted).popitem(last=False)[1]
        (self._wanted if is_wanted else self._passed)[digest] = place
        return place
