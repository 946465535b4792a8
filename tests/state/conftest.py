from tests.runtime.conftest import traces  # noqa: F401
