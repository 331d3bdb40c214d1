import functools

import pytest

from benchmarks import architectures


@pytest.fixture(scope="session")
def full_size(tmp_path_factory):
    """The folder of a published architecture, with true headers and no weights behind them."""
    return functools.cache(lambda kind: str(architectures.write(kind, tmp_path_factory.mktemp(kind), "meta")))


@pytest.fixture(scope="session")
def wide_flux(tmp_path_factory):
    """Wide enough that padding is a negligible share of its parameters."""
    return str(architectures.write("flux", tmp_path_factory.mktemp("wide"), "cpu", shrink=True, num_attention_heads=8))
