"""The host loop: it dispatches ranges of steps, and runs validation and the callback between them."""

import dataclasses
import time

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxloss._train import diagnosis, schedule_free
from jaxloss._train.arguments import Schedule
from jaxloss._train.interrupts import restore_keyboard_interrupt
from jaxloss._train.learner import Learner
from jaxloss._train.models import Weights
from jaxloss._train.objective import LOSS
from jaxloss._train.result import (
    DivergenceError,
    LoopState,
    MasterLoopState,
    TrainingInterrupted,
    TrainResult,
    format_recovery_note,
)
from jaxloss._train.rollback import NonFiniteStepError, RollbackManager, Snapshot
from jaxloss._train.steps import UNLIMITED, DataSource, Records, StepRange
from jaxloss._train.validation import Validator

_TARGET_RANGE_SECONDS = 0.5
_MULTIPROCESS_RANGE_STEPS = 32


@dataclasses.dataclass
class Driver:
    learner: Learner
    rollback: RollbackManager
    source: DataSource
    validator: Validator | None
    schedule: Schedule

    def __post_init__(self) -> None:
        self._start = self.rollback.snapshot.position
        self._best: tuple[Snapshot, Weights, int] | None = None
        """The arguments of `_build_result` at the lowest validation loss."""
        self._has_hooks = self.validator is not None or self.schedule.callback is not None
        self._first_range: StepRange | None = None
        self._step_count = self._last_hook_step = 0
        self._steps_per_range = 1
        self.stopped_early = False
        """Whether the callback or `patience` ended the run."""

    def run_training(self, progress: bool) -> TrainResult:
        try:
            try:
                with (
                    tqdm(total=self._get_total_steps(), unit="step", disable=not progress) as progress_bar,
                    restore_keyboard_interrupt(),
                ):
                    try:
                        self._run_steps(progress_bar)
                    finally:
                        self.rollback.commit_steps()
                    self._update_progress(progress_bar)
            except NonFiniteStepError as error:
                step = self.rollback.snapshot.step_count
                cause = diagnosis.diagnose_divergence(self.learner, self.rollback, error.step_range)
                message = f"Training diverged at step {step}. {cause}"
                raise DivergenceError(message, step, self._build_current_result()) from None
        except KeyboardInterrupt:
            raise TrainingInterrupted(self._build_current_result()) from None
        except Exception as error:
            vars(error)["result"] = result = self._build_current_result()
            if len(result.losses) or isinstance(error, DivergenceError):
                error.add_note(format_recovery_note(result))
            raise
        return self._build_current_result()

    def _build_current_result(self) -> TrainResult:
        """A new result, which shares no mutable object with the run."""
        best = self._best and self._build_result(*self._best)
        evaluation_count = self.validator.evaluation_count if self.validator else 0
        return dataclasses.replace(
            self._build_result(self.rollback.snapshot, None, evaluation_count), best=best
        )

    def _build_result(
        self, snapshot: Snapshot, eval_weights: Weights | None, evaluation_count: int
    ) -> TrainResult:
        carry = self.learner.unflatten_carry(snapshot.leaves)
        metrics = _copy_records(self.rollback.history.get_prefix(snapshot.step_count))
        epoch, batch = map(jnp.asarray, snapshot.position.to_int32())
        master = carry.copies
        if schedule_free.is_used(carry.opt_state):
            pairs = zip(carry.copies, jax.tree.leaves(carry.weights.trained), strict=True)
            master = [leaf if copy is None else copy for copy, leaf in pairs]
        opt_state = (
            MasterLoopState(carry.opt_state, epoch, batch, master)
            if jax.tree.leaves(master)
            else LoopState(carry.opt_state, epoch, batch)
        )
        weights = carry.weights if eval_weights is None else jax.tree.map(lambda leaf: leaf, eval_weights)
        validation = self.validator.history.get_prefix(evaluation_count) if self.validator else {}
        params, losses = self.learner.adapter.build_model(weights), metrics.pop(LOSS)
        return TrainResult(params, opt_state, losses, carry.state, metrics, _copy_records(validation))

    def diagnose_result(self, result: TrainResult, is_resumed: bool, is_shuffled: bool) -> str | None:
        """The warning for the completed run, if there is one."""
        if self._first_range is None:
            return None
        first_step, is_full_batch = (
            self._first_range._replace(step_count=1),
            self.source.batches_per_epoch == 1,
        )
        # The first loss is a baseline only at the initial parameters, and on a large batch.
        has_baseline = not is_resumed and (
            is_full_batch or first_step.store.get_batch_sizes(first_step.start, 1)[0] >= 16
        )

        def recompute_first_loss() -> float:
            return self.rollback.dispatch_on_copy(first_step)[1].fetch_records()[LOSS][0]

        recompute = None if is_shuffled or is_full_batch else recompute_first_loss
        return diagnosis.diagnose_losses(
            result.losses, self.source.batches_per_epoch, has_baseline, recompute
        )

    def _get_total_steps(self) -> int | None:
        epochs, steps = self.schedule.epochs, self.schedule.steps
        if self.source.batches_per_epoch:
            steps = min(steps, max(0, epochs * self.source.batches_per_epoch - self._start.batch))
        return steps if steps < UNLIMITED else None

    def _get_step_limit(self) -> int:
        """The maximum number of steps in the next range."""
        limit = min(self._steps_per_range, self.schedule.steps - self._step_count)
        if interval := self.schedule.validate_every:
            return min(limit, interval - self._step_count % interval)
        if self._has_hooks and (interval := self.source.batches_per_epoch):
            return min(limit, interval - (self._start.batch + self._step_count) % interval)
        return limit

    def _run_steps(self, progress_bar: tqdm) -> None:
        interval, start_time = self.schedule.validate_every, 0.0
        ranges = self.source.iterate_ranges(self._start, self.schedule.epochs, self._get_step_limit)
        while not self.stopped_early and self._step_count < self.schedule.steps:
            if (step_range := next(ranges, None)) is None:
                break
            self.rollback.submit_range(step_range)
            if self._first_range is None:
                self._first_range, start_time = step_range, time.perf_counter()  # Excludes compilation.
            elif jax.process_count() > 1:
                self._steps_per_range = _MULTIPROCESS_RANGE_STEPS  # Timings would differ between processes.
            else:
                elapsed_seconds = time.perf_counter() - start_time
                self._steps_per_range = max(
                    1, int(self._step_count * _TARGET_RANGE_SECONDS / elapsed_seconds)
                )
            self._step_count += step_range.step_count
            if (self._step_count % interval if interval else step_range.end.batch) == 0:
                self._run_hooks()
            self._update_progress(progress_bar)
        if not (interval and self._last_hook_step):
            self._run_hooks()

    def _run_hooks(self) -> None:
        """Run validation and the callback, at most once per step."""
        if not self._has_hooks or self._last_hook_step == self._step_count:
            return
        self._last_hook_step, evaluations_since_best = self._step_count, 0
        self.rollback.commit_steps()
        if self.validator:
            snapshot = self.rollback.snapshot
            self.validator.evaluate_model(snapshot.leaves, self._step_count)
            if not (evaluations_since_best := self.validator.count_evaluations_since_best()):
                eval_weights = self.learner.unflatten_carry(snapshot.leaves).compute_eval_weights()
                self._best = snapshot, eval_weights, self.validator.evaluation_count
        should_stop = self.schedule.callback and self.schedule.callback(self._build_current_result())
        self.stopped_early = bool(should_stop) or evaluations_since_best >= self.schedule.patience

    def _update_progress(self, progress_bar: tqdm) -> None:
        if progress_bar.disable:
            return
        columns = {name or "loss": values for name, values in self.rollback.fetch_latest_records().items()}
        if self.validator:
            validation = self.validator.history.get_prefix(self.validator.evaluation_count)
            columns |= {f"val {name}": values for name, values in validation.items() if name != "step"}
        progress_bar.total = self._get_total_steps()
        postfix = ", ".join(f"{name} {values[-1]:.4g}" for name, values in columns.items() if len(values))
        progress_bar.set_postfix_str(postfix, refresh=False)
        progress_bar.update(self._step_count - progress_bar.n)


def _copy_records(records: Records) -> Records:
    return {name: values.copy() for name, values in records.items()}
