import pytest

from tests import tiny


@pytest.fixture(scope="session")
def stella(tmp_path_factory):
    return tiny.write_stella(tmp_path_factory.mktemp("stella"))


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return tiny.write_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    """Its length is limited by its table of positions alone."""
    folder = tmp_path_factory.mktemp("roberta")
    tiny.write_transformer(folder, "RobertaForMaskedLM", max_length=96, max_position_embeddings=98)
    return tiny.write_modules(folder, "mean_tokens", {})
