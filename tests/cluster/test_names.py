import pytest

from lorafleet.cluster.names import name_fault, parse_model


@pytest.mark.parametrize("name", ["a", "org/team:v1.2_a-b", "..", "x" * 200])
def test_valid_name_parses_with_and_without_a_version(name):
    assert name_fault(name, "base") is None
    assert (parse_model(name), parse_model(f"{name}@12")) == ((name, None), (name, 12))


@pytest.mark.parametrize(
    "name", ["", "a b", "a\n", "é", "a@1", "a%", "\0", "x" * 10**5, "base"], ids=len
)
def test_invalid_name_has_a_short_reason(name):
    assert 0 < len(name_fault(name, "base")) < 400


@pytest.mark.parametrize("model", ["", "@1", "a@", "a@-1", "a@1@2", "a@\u0661", "a@" + "9" * 99])
def test_malformed_model_names_nothing(model):
    assert parse_model(model) is None
