import pytest

from tests.harness.processes import Workers


@pytest.fixture
def fleet(site, model, tmp_path):
    def make(url=site.url, **config):
        workers = Workers("tests.jobs.app", url, tmp_path, MODEL_URL=model.url, **config)
        return site.enter_context(workers)

    return make
