import collections
import sys

from jaxls.runtime import idle_imports


def test_import_until_stops_when_done_and_continues_in_the_next_call(tmp_path, monkeypatch):
    for name in ("idle_first", "idle_second"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(idle_imports, "_PENDING_NAMES", collections.deque())
    idle_imports.schedule_imports("idle_first", "idle_second")
    idle_imports.import_until(lambda: "idle_first" in sys.modules)
    assert "idle_first" in sys.modules and "idle_second" not in sys.modules
    idle_imports.import_until(lambda: False)
    assert "idle_second" in sys.modules
