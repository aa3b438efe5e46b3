import numpy as np
import pytest

from vkinfer.errors import VkinferError
from vkinfer.files.gguf import Metadata

VALUES = {
    "count": 7,
    "ratio": 0.5,
    "on": True,
    "name": "llama",
    "tokens": ["a", "b"],
    "same": np.array([4, 4, 4], np.uint16),
    "varied": np.array([4, 8]),
    "empty": np.array([], np.int32),
}
ACCEPTED = {
    "integer": {"count": 7, "same": 4},
    "number": {"count": 7.0, "ratio": 0.5, "same": 4.0},
    "flag": {"on": True},
    "string": {"name": "llama"},
    "strings": {"tokens": ["a", "b"]},
    "array": {key: VALUES[key] for key in ("same", "varied", "empty")},
}


@pytest.mark.parametrize("getter", ACCEPTED)
def test_a_getter_takes_its_own_kind_and_names_the_key_of_any_other(getter):
    get = getattr(Metadata(VALUES), getter)
    for key in VALUES:
        if key in ACCEPTED[getter]:
            assert repr(get(key)) == repr(ACCEPTED[getter][key])
        else:
            with pytest.raises(VkinferError, match=f"'{key}' should be"):
                get(key)


@pytest.mark.parametrize("getter", ACCEPTED)
def test_a_missing_key_needs_a_default(getter):
    get = getattr(Metadata(VALUES), getter)
    default = next(iter(ACCEPTED[getter].values()))
    assert repr(get("absent", default)) == repr(default)
    with pytest.raises(VkinferError, match="lacks 'absent'"):
        get("absent")
