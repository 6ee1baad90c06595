"""Runs recorded launches again in a worker: the kernel as written, and a winner in its place."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from tuner.errors import MachineError, MismatchError, VariantError
from tuner.frontends.capture.signature import LeftAloneError
from tuner.frontends.capture.spaces import RecordedKernel
from tuner.measure.cases import Case
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup, Sizing, require_fit
from tuner.programs.winners import Winner
from tuner.space.plan import Plan
from tuner.space.problem import Problem
from tuner.space.space import BaseSpace
from tuner.tuning.device_group import DeviceGroup
from tuner.tuning.options import Options

# A grid that is shorter by this much ends inside a vector, and inside most merged work-items.
_RAGGED = 3


class Replayer:
    def __init__(self, group: DeviceGroup, options: Options) -> None:
        self.device, self.options, self._backend = group.device, options, group.backend

    @contextmanager
    def opened(self, space: BaseSpace) -> Iterator[tuple[Evaluator, Case]]:
        """Yields an evaluator, and a case with the space's data and the kernel as written."""
        problem = Problem(space, space.size(), self.device, "kernel")
        setup = Setup.of(problem, timeout=self.options.timeout, seed=self.options.seed)
        require_fit(setup)
        # The workers of the next search stay alive.
        setup = replace(setup, most_workers=self.options.most_workers, keeps_workers=True)
        with closing(self._backend.open(setup, Clock())) as evaluator:
            assert isinstance(evaluator, Evaluator)
            yield evaluator, Case("", Sizing.of(problem), {}, problem.plan({}), is_promised=True)

    def require_steady(self, kernel: RecordedKernel, is_recorded_here: bool) -> bool:
        """Raises unless each recorded launch gives the same bits again.

        On the recording's device those are the program's own outputs. Returns whether the kernel
        fills each buffer that it only writes.
        """

        def error_of(space: BaseSpace) -> VariantError | None:
            with self.opened(space) as (evaluator, case):
                return _error_in(evaluator, case, case.baseline)

        for sample in kernel.samples:
            error = error_of(kernel.to_check(sample, is_exact=True, is_answered=is_recorded_here))
            if isinstance(error, MismatchError):
                raise LeftAloneError(
                    "its output varies from run to run, as with a race or with atomics on floats"
                )
            if error:
                raise LeftAloneError(f"it fails when it runs alone. {error}")
        filling = kernel.to_check(
            kernel.sample, True, overwrites=True, is_answered=is_recorded_here
        )
        return any(each.role == "out" for each in filling.buffers) and not error_of(filling)

    def error_of(self, winner: Winner) -> str:
        """Checks a winner on each recorded launch, and on a grid with ragged edges."""
        kernel = winner.kernel
        for sample in filter(winner.covers, kernel.samples):
            with self.opened(kernel.to_check(sample, winner.is_exact)) as (evaluator, case):
                cases = [case]
                if sample is kernel.sample and winner.takes_grid:
                    cases.append(replace(case, baseline=_ragged(case.baseline), is_promised=False))
                for each in cases:
                    if error := _error_in(evaluator, each, winner.in_place_of(each.baseline)):
                        return _first_sentence(error)
        return ""


def _error_in(evaluator: Evaluator, case: Case, plan: Plan) -> VariantError | None:
    try:
        return evaluator.try_case(replace(case, plans={"": plan})).errors.get("")
    except MachineError:
        raise
    except VariantError as error:
        return error


def _first_sentence(error: VariantError) -> str:
    """The rest tells how to change a space's tolerance."""
    return error.message.partition(". ")[0].rstrip(".")


def _ragged(plan: Plan) -> Plan:
    """A part of the same work-items. The kernel does not use its group, so it needs none."""
    (launch,) = plan.launches
    grid = tuple(n - _RAGGED if n > 4 * _RAGGED else n for n in launch.global_size)
    return replace(plan, launches=(replace(launch, global_size=grid, local_size=None),))
