import io
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapesafe._weights.checkpoint import pickles
from shapesafe._weights.checkpoint.pickles import Inert, Unpickler

FLAT = (
    st.none()
    | st.booleans()
    | st.integers(-(2**59), 2**59)
    | st.text(max_size=5)
    | st.binary(min_size=1)
)
DATA = st.recursive(
    FLAT | st.integers() | st.floats(allow_nan=False),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(FLAT, inner) | st.sets(FLAT)
    ),
    max_leaves=10,
)


def load(data):
    return Unpickler({}).load(io.BytesIO(data))


@given(DATA, st.integers(2, 5))
def test_plain_data_equals_the_standard_librarys(value, protocol):
    assert load(pickle.dumps(value, protocol)) == value


def test_a_name_is_neither_imported_nor_called():
    made = load(b"cno_such_module\nrun\n(K\x01tR.")
    assert (type(made), made.name, made.args) == (Inert, "no_such_module.run", (1,))


@pytest.mark.parametrize(
    "key", [b")" + b"\x85" * 200_000, b")" + b"2\x86" * 200], ids=["deep", "wide"]
)
def test_a_key_whose_hash_would_crash_or_never_end_is_not_hashed(key):
    assert [type(each) for each in load(b"}" + key + b"Ns.")] == [Inert]


def test_copies_of_one_long_list_count_against_the_limit(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_STEPS", 10_000)
    data = b"cbuiltins\nset\nq\x00](" + b"N" * 1000 + b"e\x85q\x01" + b"h\x00h\x01R" * 20 + b"."
    with pytest.raises(ValueError, match="10,000 steps"):
        load(data)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory through /proc")
def test_mutated_files_load_or_are_refused(pytestconfig):
    command = [sys.executable, "-m", "tests.weights.fuzzing", "600"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=300)
