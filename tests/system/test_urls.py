"""Credentials leave an address on the way in, and come back only for a request."""

import pytest

from tutee.system import urls
from tutee.system.errors import InputError


@pytest.fixture(autouse=True)
def _no_secrets(monkeypatch):
    monkeypatch.setattr(urls, "SECRETS", {})


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("https://me:hunter@127.0.0.1:80/a.tar", "https://127.0.0.1:80/a.tar"),
        ("https://me:hun@ter@127.0.0.1/a.tar?sig=hunter%2F+/=@#", "https://127.0.0.1/a.tar"),
        ("http://[::1]:80/a b#2.tar?hunter", "http://[::1]:80/a b#2.tar"),
        ("http://127.0.0.1:80/me@2x/a.tar", "http://127.0.0.1:80/me@2x/a.tar"),
        ("s3://bucket/[ab]@*.tar", "s3://bucket/[ab]@*.tar"),
    ],
)
def test_an_address_comes_back_as_it_was_given(given, public):
    assert urls.without_secrets(given) == public
    assert urls.with_secrets(public) == given


@pytest.mark.parametrize("password", ["hunter/2", "hunter?2", "123?hunter", "hunter[2", "hunter\u21002"])
def test_a_password_that_breaks_the_address_is_refused_unquoted(password):
    with pytest.raises(InputError, match="password") as refusal:
        urls.without_secrets(f"https://me:{password}@127.0.0.1/a.tar")
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("path", ["C://images", "images/a://b", "what?.png", "me@home", 0.2, None])
def test_anything_else_is_no_address(path):
    assert not urls.is_url(path)
    assert urls.without_secrets(path) == path
