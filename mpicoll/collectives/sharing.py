"""What `shared=True` adds to a collective."""

from ..arrays import Array
from ..errors import InvalidArgumentError
from ..runtime.plan import Plan


class Shareable(Plan):
    """Without shared memory, the result is a private copy that is read-only all the same."""

    @property
    def shared(self) -> bool:
        return bool(self.options.get("shared"))

    def takes_out(self) -> bool:
        return not self.shared

    def check(self, out: object) -> None:
        if self.shared:
            raise InvalidArgumentError("out= cannot hold a shared=True result; pass only one")
        super().check(out)

    def seal(self, result: Array) -> Array:
        if self.shared:
            result.flags.writeable = False
        return result
