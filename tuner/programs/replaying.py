"""Runs recorded launches again in a worker: the kernel as written, and a winner in its place."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from tuner.errors import MachineError, MismatchError, VariantError
from tuner.frontends.capture.recording import Sample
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

    def _error_as_written(self, space: BaseSpace) -> VariantError | None:
        with self.opened(space) as (evaluator, case):
            return _error_in(evaluator, case, case.baseline)

    def why_unsteady(self, kernel: RecordedKernel, is_recorded_here: bool) -> str:
        """Returns "" if each recorded launch gives the same bits again.

        On the recording's device, those must be the program's own outputs.
        """
        for sample in kernel.samples:
            space = kernel.to_check(sample, is_exact=True, is_answered=is_recorded_here)
            error = self._error_as_written(space)
            if isinstance(error, MismatchError):
                return "its output varies from run to run, as with a race or with atomics on floats"
            if error:
                return f"it fails when it runs alone. {_first_sentence(error)}"
        return ""

    def fills_its_outputs(self, kernel: RecordedKernel) -> bool:
        """Whether the kernel writes every value of each buffer that it never reads."""
        space = kernel.to_check(kernel.sample, is_exact=True, overwrites=True)
        has_pure_outputs = any(each.role == "out" for each in space.buffers)
        return has_pure_outputs and not self._error_as_written(space)

    def why_wrong(self, winner: Winner, other_sizes: Sequence[RecordedKernel]) -> str:
        """Returns "" if the winner is right on each recorded launch that it may get.

        It must also be right on a grid with ragged edges, and on more varied data.
        """
        own = winner.kernel
        launches = [(own, sample) for sample in own.samples]
        launches += [(other, other.sample) for other in other_sizes]
        for kernel, sample in launches:
            if winner.may_get(kernel, sample) and (error := self._error_of(winner, kernel, sample)):
                return _first_sentence(error)
        # A test card has too few values to show that a variant rounds differently.
        if winner.is_exact and (varied := own.varied_sample()):
            error = self._error_of(winner, own, varied, is_recorded=False)
            return _first_sentence(error) if error else ""
        return ""

    def _error_of(
        self, winner: Winner, kernel: RecordedKernel, sample: Sample, is_recorded: bool = True
    ) -> VariantError | None:
        with self.opened(kernel.to_check(sample, winner.is_exact)) as (evaluator, case):
            # A case that is not promised is left out if the kernel as written fails it.
            cases = [replace(case, is_promised=is_recorded)]
            if sample is winner.kernel.sample and winner.takes_grid:
                cases.append(replace(case, baseline=_ragged(case.baseline), is_promised=False))
            errors = (_error_in(evaluator, x, winner.in_place_of(x.baseline)) for x in cases)
            return next(filter(None, errors), None)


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
    """Shrinks the grid, to test a variant's edges. This kernel does not depend on its group."""
    (launch,) = plan.launches
    grid = tuple(n - _RAGGED if n > 4 * _RAGGED else n for n in launch.global_size)
    return replace(plan, launches=(replace(launch, global_size=grid, local_size=None),))
