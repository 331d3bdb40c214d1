"""The `dreamfleet` command: find the subcommand, run it, and turn its failure into a message and an exit code."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from . import __version__
from .base.console import setup_logging
from .base.errors import BadInput, Exit, Failure

COMMANDS = {
    "train": "Check the inputs, start or resume the run, and export the result.",
    "batch": "Train many runs or a sweep, on workers that load the model once.",
    "plan": "Print what `train` would run, with no GPU and no weights.",
    "status": "Show a run's state, step and checkpoints, or a batch's runs.",
    "export": "Write usable weights from any checkpoint.",
    "sample": "Make pictures with a run, a checkpoint, a LoRA or a model.",
    "quality": "Train and score the DreamBooth paper's subjects, and print its table.",
    "doctor": "Check this node: driver, GPUs, shared memory, disk, bucket and peers.",
    "fetch": "Copy a model to a folder or bucket, for nodes with no internet.",
    "demo": "A whole run on a miniature model, offline.",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a prompt or a path may hold what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except Failure as failure:
        label = "stopped" if failure.exit_code == Exit.STOPPED else "error"
        print(f"dreamfleet: {label}: {failure}", file=sys.stderr)
        return failure.exit_code
    except KeyboardInterrupt:
        print("dreamfleet: stopped: interrupted.", file=sys.stderr)
        return Exit.STOPPED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.FAILED
    return code


def split_command(argv: list[str]) -> tuple[str, list[str]]:
    """The subcommand and its arguments. Flags alone mean `train`, as does what used to follow `accelerate`."""
    # The deepspeed launcher puts this in front of the command, and sets LOCAL_RANK as well.
    argv = [word for word in argv if not word.startswith(("--local_rank=", "--local-rank="))]
    first = argv[0] if argv else "train"
    if first in COMMANDS:
        return first, argv[1:]
    if first == "launch":
        return "train", argv[1:]
    if first.startswith("-") or first.endswith(".py"):
        return "train", argv
    from .config.spelling import suggest  # not at the top: `train` must catch signals before the slow imports

    raise BadInput(f"There is no command {first!r}.{suggest(first, COMMANDS)} The commands are {', '.join(COMMANDS)}.")


def _dispatch(argv: list[str]) -> int:
    if argv == ["--version"]:
        print(f"dreamfleet {__version__}")
        return Exit.FINISHED
    if argv in (["-h"], ["--help"], ["help"]):
        print(_overview())
        return Exit.FINISHED
    if not argv and not any(name.startswith("DREAMFLEET_") for name in os.environ):
        print(_overview(), file=sys.stderr)
        return Exit.BAD_INPUT
    command, arguments = split_command(argv)
    setup_logging()
    return import_module(f".commands.{command}", __package__).main(arguments)


def _overview() -> str:
    commands = "\n".join(f"  {name:<8}{summary}" for name, summary in COMMANDS.items())
    return f"""\
usage: dreamfleet [COMMAND] [FLAGS]

DreamBooth fine-tuning of diffusion and flow models as a cluster job. Flags with no command mean `train`:

  dreamfleet --pretrained_model_name_or_path MODEL --instance_data_dir PHOTOS \\
             --instance_prompt "a photo of sks dog" --output_dir OUTPUT

commands:
{commands}

`dreamfleet COMMAND --help` lists a command's flags, and `dreamfleet train --help` every setting.
Exit codes: 0 finished; 2 bad input, so do not retry; 75 stopped, so run the same command again; 1 anything else."""
