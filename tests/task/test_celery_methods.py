from unittest import mock

import pytest

from tests.testapp.tasks.basics import echo

pytestmark = [pytest.mark.once, pytest.mark.parametrize("name", ["delay", "apply_async"])]


def test_a_method_of_celerys_names_enqueue(name):
    with pytest.raises(AttributeError, match=rf"no \.{name}\(\).*\.enqueue\("):
        getattr(echo, name)(1)


def test_neither_a_task_nor_its_mock_passes_for_celerys(name):
    for each in echo, echo.using(priority=1), mock.create_autospec(echo), mock.Mock(spec=echo):
        assert (hasattr(each, name), hasattr(each, "enqueue")) == (False, True)
    with pytest.raises(AttributeError), mock.patch.object(echo, name):
        pass
