"""Plays the training loop's part."""

from contextlib import closing, contextmanager

from PIL import Image

from trainer.report.reporter import Reporter
from trainer.state.output import Output


@contextmanager
def attempt(job, start_step=0, state="stopped"):
    with closing(Output(job)) as output:
        reporter = Reporter(job, output, start_step)
        try:
            yield reporter
        finally:
            reporter.close(state)


def take_steps(reporter, first, last, loss=0.5):
    for step in range(first, last + 1):
        reporter.step(step, {"loss": loss, "instance_loss": loss, "lr": 1e-4, "grad_norm": 0.25, "seconds": 2.0})


def show(reporter, step, prompt="sks toy on the moon", **scores):
    reporter.preview(step, {prompt: [Image.new("RGB", (32, 32), (step, 0, seed)) for seed in (0, 200)]}, scores)
