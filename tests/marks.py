import pytest


def slow(*values, **options):
    """A case that only `--thorough` runs, of a test whose other cases always run."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
