"""The keyed all-gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array, DType
from ..collectives import all_gather
from ..collectives.arguments import joined
from ..collectives.ragged import counted
from ..scope import Scope
from .keyed import KeyedOp


class CollectiveGather(KeyedOp):
    """Every member gets all members' inputs, joined on axis 0 in rank order."""

    __slots__ = ()
    OP_NAME = "CollectiveGather"

    @classmethod
    def create(
        cls,
        scope: Scope,
        input: ArrayLike,
        group_size: int,
        group_key: int,
        instance_key: int,
        shape: Sequence[int | None] | None = None,
        *,
        ragged: bool = False,
        timeout_seconds: float | None = None,
        communication_hint: str = "auto",
    ) -> CollectiveGather:
        """Start the gather. Scalars gather into a vector.

        Args:
            shape: The expected shape of the result. None, for all or one length, accepts any.
            ragged: Let the members differ in their number of rows.
        """
        options = (communication_hint, ragged, False, shape)
        return cls._start(
            scope,
            all_gather.describe,
            input,
            group_size,
            group_key,
            instance_key,
            timeout_seconds,
            options,
        )

    def data(self) -> Array:
        """Wait, and return the result: the same private array on every call."""
        result = self._work.queue.outcome(self._work)
        array: Array = result if type(result) is np.ndarray else result.array
        return array

    _result = data

    def counts(self) -> Array:
        """Wait, and return the number of rows that came from each member."""
        return np.asarray(counted(self._work.outcome(), self._work.group.size)[1])

    def _foresee(self) -> tuple[DType | None, Any]:
        dtype, shape = super()._foresee()
        return dtype, None if shape is None else joined(shape, self._work.group.size)
