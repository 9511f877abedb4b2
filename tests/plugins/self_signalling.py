"""Sends its own process a signal at a chosen moment: STOP_AT is "SIGNAL PHASE STEP"."""

import os
import signal

from benchharness.storage import checkpoints, shards
from benchharness.training.evaluation import evaluator
from benchharness.training.steppers import compiled


def arm(signal_name, phase, at_step):
    def send_if(reached):
        if reached:
            os.kill(os.getpid(), signal.Signals[signal_name])

    advance, evaluate, write = (
        compiled.CompiledStepper.advance,
        evaluator.Evaluator.launch_on,
        checkpoints.write_atomically,
    )

    def in_training(self, state, step, count):
        state = advance(self, state, step, min(count, max(at_step - step, 1)))
        send_if(step + count >= at_step)
        return state

    def in_evaluation(self, state, stepper, between_batches):
        batches = iter(range(1000))

        def between():
            send_if(int(state.step) == at_step and next(batches) == 1)
            between_batches()

        return evaluate(self, state, stepper, between)

    def in_save(path, content):  # Orbax has written the arrays, and the rest is missing.
        send_if(f'"reported_step": {at_step},' in content)
        write(path, content)

    def in_pieces(folder, tree):  # Of a sharded checkpoint, only some pieces are written.
        if saving == [at_step]:
            write_tree(folder, dict(list(tree.items())[:3]))
            send_if(True)
        write_tree(folder, tree)

    def noting_step(arrays):
        saving[:] = [int(arrays["/step"])]
        return own_pieces(arrays)

    saving, write_tree, own_pieces = [], shards.write_tree, shards.own_pieces
    if phase == "pieces":
        shards.write_tree, shards.own_pieces = in_pieces, noting_step
    elif phase == "training":
        compiled.CompiledStepper.advance = in_training
    elif phase == "evaluation":
        evaluator.Evaluator.launch_on = in_evaluation
    else:
        checkpoints.write_atomically = in_save


if "STOP_AT" in os.environ:
    name, phase, step = os.environ["STOP_AT"].split()
    arm(name, phase, int(step))
