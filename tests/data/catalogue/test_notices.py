"""What the user is told while data is opened, and what is kept from them."""

import pytest

import tutee
from tests.data.catalogue.support import notices_of, opened, write_table, write_tree
from tutee.system.messages import recorded


def test_a_table_of_exclusions_says_nothing_of_its_columns(tmp_path):
    data = write_tree(tmp_path / "data", "#.png")
    notices = notices_of(data, exclude=write_table(tmp_path, "path,reason,by\n0.png,blurred,me\n"))
    assert "by --exclude" in notices
    assert "The columns of" not in notices


def test_a_table_of_ids_says_nothing_of_the_other_files_beside_it(tmp_path):
    write_tree(tmp_path, "images/#.jpg M:masks/#.png")
    notices = notices_of(write_table(tmp_path, "id,label,note\n0,a,x\n1,b,y\n"))
    assert notices.index("2 of 2 rows") < notices.index("Not used: 'note'")
    assert "masks belong to" not in notices


def test_refused_data_gets_its_notices_in_the_refusal_alone(tmp_path):
    write_tree(tmp_path, "a/#.png")
    with recorded() as messages, pytest.raises(tutee.InputError, match=r"no image is left\. Left out, by --exclude a"):
        opened(tmp_path, exclude="a")
    assert messages.texts == []
