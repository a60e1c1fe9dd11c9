import shutil

import pytest


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    browsers = pytest.importorskip("tests.support.browsers")
    if not all(map(shutil.which, programs := browsers.PROGRAMS[request.param])):
        pytest.skip(f"needs {' and '.join(programs)}")
    with browsers.started(request.param) as driver:
        yield browsers.Page(driver).prepare()


@pytest.fixture
def page(browser):
    """The test fails on any script error, broken policy, or request to another origin."""
    yield browser
    faults = browser.faults()
    browser.driver.execute_script("localStorage.clear()")
    browser.driver.get("about:blank")
    assert not faults
