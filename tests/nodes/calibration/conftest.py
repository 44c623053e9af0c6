import pytest


@pytest.fixture(autouse=True)
def _leaves_nothing_behind(folders, monkeypatch):
    monkeypatch.setattr("folder_paths.temp_directory", str(folders / "temp"))
    yield
    assert not list(folders.glob("temp/*"))


@pytest.fixture
def small_pictures(monkeypatch):
    """Just enough rows, for speed."""
    from comfy_w6a8.nodes.calibration import prompt_runs

    sizes = tuple(
        prompt_runs._MadeUp(side=128, tokens=64, steps=3, strength=strength, pooled_strength=strength)
        for strength in (0.0, 1.0, 1.0)
    )
    monkeypatch.setattr(prompt_runs, "_MADE_UP", sizes)
    monkeypatch.setattr(prompt_runs, "_MORE_TEXT", prompt_runs._MORE_TEXT._replace(side=128))


class Bar(list):
    """Each share that ComfyUI is told to show."""

    def is_one_sweep(self):
        return len(self) > 10 and self == sorted(self) and self[0] < 0.1 and self[-1] == 1


@pytest.fixture
def bar(monkeypatch):
    shown = Bar()
    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", lambda done, total, *_, **__: shown.append(done / total))
    monkeypatch.setattr("comfy.utils.PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    return shown
