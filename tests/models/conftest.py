"""Tiny bases and a plain adapter, which the tests of models share."""

import shutil

import pytest
import tiny


@pytest.fixture(scope="session")
def untied_base(tmp_path_factory):
    """A Qwen2, so that some layers have biases."""
    return tiny.make_base(tmp_path_factory.mktemp("untied"), "qwen2", tie_word_embeddings=False)


@pytest.fixture(scope="session")
def tied_base(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("tied"), "qwen2", tie_word_embeddings=True)


@pytest.fixture(scope="session")
def plain_adapter(tmp_path_factory, untied_base):
    return tiny.make_adapter(tmp_path_factory.mktemp("plain"), untied_base)


@pytest.fixture
def folder(tmp_path, plain_adapter):
    """A plain adapter that a test may change."""
    return shutil.copytree(plain_adapter, tmp_path / "adapter")
