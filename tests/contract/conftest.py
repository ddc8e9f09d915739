import jax
import pytest


@pytest.fixture
def lenient_promotion():
    """Flax's own layers rely on it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
