import os

import pytest

from trainer.cluster.gpus import visible_gpus

if os.environ.get("TESTS_USE_GPU") and not visible_gpus():
    pytest.exit("These tests need an NVIDIA GPU, and none is visible.", returncode=2)
