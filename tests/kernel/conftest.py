import pytest
from builds import with_fault

from kogen.compiler import pipeline
from kogen.engine import prefills


@pytest.fixture
def plant(monkeypatch):
    """Replaces the first match of `pattern` in every kernel that is loaded from here on, or every batch kernel."""

    def replace(pattern, replacement, batch=False):
        render = pipeline.render_kernel

        def faulty(schedule, *arguments):
            source = render(schedule, *arguments)
            return source if batch and not schedule.batch else with_fault(source, pattern, replacement)

        monkeypatch.setattr(pipeline, "render_kernel", faulty)

    return replace


@pytest.fixture(scope="module", autouse=True)
def prefill_only_when_asked(request):
    """So that a test runs the same kernels on a GPU as in the simulator. Real models get what users get."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("hub"):
            patch.setattr(prefills, "pays_on", lambda card: False)
        yield
