import pytest
from accelerate.state import AcceleratorState, GradientState

from tests.support.corpora import varied, write_split


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "corpus", "train", varied(37))
    write_split(tmp_path / "corpus", "dev", varied(11))
    return tmp_path / "corpus"


@pytest.fixture(autouse=True)
def no_accelerator_yet():
    """Accelerate keeps its state for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
