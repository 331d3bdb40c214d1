"""The DreamBooth paper's evaluation. It lives in the package, so that an installed copy has it too."""

import runpy

if __name__ == "__main__":
    runpy.run_module("trainer.commands.quality", run_name="__main__")
