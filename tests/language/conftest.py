import pytest


@pytest.fixture(scope="session")
def model(shared_folder):
    """The folder of a tiny model."""
    from tests.language.tiny import save_model

    return str(shared_folder("tiny-language-model", save_model))
