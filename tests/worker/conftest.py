import warnings

import pytest
import tiny
import torch


@pytest.fixture(autouse=True)
def torch_threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def adapters(base, tmp_path_factory):
    options = {
        "plain": {},
        "other": {"seed": 1, "r": 3, "target_modules": ["q_proj", "down_proj"]},
        "head": {"seed": 2, "modules_to_save": tiny.TABLES},
        "wide": {"seed": 3, "modules_to_save": tiny.TABLES, "vocab_size": tiny.VOCAB_SIZE + 9},
        "overflowing": {"noise": 1e25},
    }
    folder = tmp_path_factory.mktemp("adapters")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        return {name: tiny.make_adapter(folder / name, base, **o) for name, o in options.items()}
