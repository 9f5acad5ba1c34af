"""The queue of sequences that wait for a slot. Callers take turns, and so do each caller's requests."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from infire_jax.scheduler.sequence import Sequence

_Samples: TypeAlias = OrderedDict[Sequence, None]
_Group: TypeAlias = OrderedDict[int, _Samples]  # by prompt, in order of arrival
_Member = TypeVar("_Member")


class WaitingQueue:
    """Waiting sequences by caller, group and prompt. Adding or removing one takes constant time."""

    def __init__(self) -> None:
        self._preempted: _Samples = OrderedDict()
        self._callers: OrderedDict[bytes, OrderedDict[Hashable, _Group]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        yield from self._preempted
        for groups in self._callers.values():
            for group in groups.values():
                yield from itertools.chain.from_iterable(group.values())

    def add(self, sequence: Sequence) -> None:
        groups = self._callers.setdefault(sequence.request.caller, OrderedDict())
        group = groups.setdefault(_group_of(sequence), OrderedDict())
        group.setdefault(id(sequence.request), OrderedDict())[sequence] = None
        self._count += 1

    def add_preempted(self, sequence: Sequence) -> None:
        """Put a sequence before all others, since it has had its turn."""
        self._preempted[sequence] = None
        self._preempted.move_to_end(sequence, last=False)
        self._count += 1

    def remove(self, sequence: Sequence, had_turn: bool = False) -> None:
        """Remove a sequence. If it `had_turn`, its caller and its group go behind their equals."""
        self._count -= 1
        if sequence in self._preempted:
            del self._preempted[sequence]
            return
        caller, name, prompt = sequence.request.caller, _group_of(sequence), id(sequence.request)
        groups = self._callers[caller]
        if had_turn:
            self._callers.move_to_end(caller)
            groups.move_to_end(name)
        del groups[name][prompt][sequence]
        if not groups[name][prompt]:
            del groups[name][prompt]
            if not groups[name]:
                del groups[name]
                if not groups:
                    del self._callers[caller]

    def siblings(self, sequence: Sequence) -> list[Sequence]:
        """The waiting samples of a sequence's request."""
        request = sequence.request
        groups = self._callers.get(request.caller)
        group = groups.get(_group_of(sequence)) if groups else None
        fresh = group.get(id(request), ()) if group else ()
        return [*(each for each in self._preempted if each.request is request), *fresh]

    def in_turn(self, running: list[Sequence]) -> Iterator[Sequence]:
        """The next sample of each prompt, in the order in which they should get a slot.

        The caller with the fewest running sequences comes first, and within it such a group. Counting
        turns alone would hand every slot, in time, to whoever has the longest replies.
        """
        yield from self._preempted
        by_caller = Counter[Hashable](sequence.request.caller for sequence in running)
        by_group = Counter(map(_group_of, running))
        for groups in _fewest_first(self._callers.items(), by_caller):
            for group in _fewest_first(groups.items(), by_group):
                yield from (next(iter(samples)) for samples in group.values())


def _group_of(sequence: Sequence) -> Hashable:
    return sequence.request.group or id(sequence.request)


def _fewest_first(
    members: Iterable[tuple[Hashable, _Member]], running: Counter[Hashable]
) -> Iterator[_Member]:
    """Sorts only the members with running sequences, which are few however long the queue is."""
    busy = []
    for name, member in members:
        if running[name]:
            busy.append((running[name], member))
        else:
            yield member
    yield from (member for _, member in sorted(busy, key=lambda pair: pair[0]))
