"""Reads the numbers of a table, which may have decimal commas and thousands separators."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from tuner.formats import cells
from tuner.formats.cells import CellError

# After so many times that prove a decimal mark, the rest of the file is not searched.
_ENOUGH_PROOFS = 200
_PLAIN = re.compile(r"\d+|0\.\d+|\d+\.(?:\d\d?|\d{4,})")


class Numbers:
    def __init__(
        self,
        rows: Callable[[], Iterable[tuple[Sequence[str], Sequence[str]]]],
        usually_points: bool,
        notes: list[str],
    ) -> None:
        """`rows` yields each row's times and its other cells. It is called only in a doubt."""
        self._rows, self._usually_points, self._notes = rows, usually_points, notes
        self._has_noted = False

    def read(self, cell: str, is_time: bool) -> str | None:
        """Returns the number as Python writes it, or None for text."""
        if _PLAIN.fullmatch(cell):
            return cell
        readings = cells.readings(cell)
        if len({*readings.values()}) < 2:
            # In a file with decimal points, a parameter such as 16,16 is text.
            is_text = not is_time and [*readings] == [","] and self._marks == {"."}
            return None if is_text else next(iter(readings.values()), None)
        marks = self._marks
        if len(marks) > 1 or (not marks and "," in cell):
            raise CellError(
                f"{cell} may be a decimal or thousands. "
                "Save the numbers with a decimal point and no thousands separator"
            )
        number = readings[next(iter(marks), ".")]
        if not self._has_noted and ("." not in number or not (marks or self._usually_points)):
            self._notes.append(f"Numbers such as {cell} were read as {float(number):g}.")
            self._has_noted = True
        return number

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the times prove, or else the other cells. Two mean a doubt."""
        by_times, by_others, proofs, has_whole_times = set[str](), set[str](), 0, False
        for times, others in self._rows():
            has_whole_times |= any(time.isdecimal() and time != "0" for time in times)
            by_times |= (marks := cells.decimal_marks(times))
            by_others |= cells.decimal_marks(cell for cell in others if not cell.isdecimal())
            if (proofs := proofs + bool(marks)) > _ENOUGH_PROOFS:
                break
        # If each time has three decimals, a program wrote them so. But 1.250 may stand beside 980.
        in_doubt = has_whole_times and not self._usually_points
        return by_times or by_others or ({".", ","} if in_doubt else set())
