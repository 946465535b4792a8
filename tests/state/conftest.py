import sys
import types

import pytest


@pytest.fixture
def settings(monkeypatch):
    module = types.ModuleType("site_settings")
    module.gain, module.unread = 1, 0
    monkeypatch.setitem(sys.modules, "site_settings", module)
    return module
