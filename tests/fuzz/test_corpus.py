import pytest

from tests.fuzz.targets import CORPUS


@pytest.mark.parametrize(
    ("target", "data"),
    [
        pytest.param(target, data, id=f"{target.__name__}-{index}")
        for target in CORPUS
        for index, data in enumerate(CORPUS[target])
    ],
)
def test_fuzz_target_passes_on_corpus(target, data):
    target(data)
