import sys
import types

import pytest

from tests.runtime.conftest import traces  # noqa: F401


@pytest.fixture
def settings(monkeypatch):
    module = types.ModuleType("site_settings")
    module.gain, module.unread = 1, 0
    monkeypatch.setitem(sys.modules, "site_settings", module)
    return module
