"""Tell whether a scope has changed a parameter since some moment. Our writes move no version counter of a module's."""

from collections.abc import Iterable
from weakref import ReferenceType, ref

from torch import Tensor


class Watch:
    """The memory that has been written since this was made."""

    def __init__(self) -> None:
        self.addresses: set[range] = set()

    def has_seen(self, tensor: Tensor) -> bool:
        return any(tensor.data_ptr() in written for written in self.addresses.copy())


class Writes:
    """Passes the writes to a root scope's parameters on to the watches that are still alive."""

    def __init__(self) -> None:
        self._watches: set[ReferenceType[Watch]] = set()

    def watch(self) -> Watch:
        watch = Watch()
        self._watches.add(ref(watch, self._watches.discard))
        return watch

    def note(self, tensors: Iterable[Tensor]) -> None:
        """The tensors are contiguous. They are not looked at unless someone is watching."""
        if self._watches:
            addresses = [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
            for reference in self._watches.copy():  # another thread may add one
                if (watch := reference()) is not None:
                    watch.addresses.update(addresses)
