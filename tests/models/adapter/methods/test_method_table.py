"""The table of methods accounts for all that the installed PEFT can save."""

import dataclasses
import json

import pytest
from peft import PEFT_TYPE_TO_CONFIG_MAPPING

from lorafleet.models.adapter.methods.table import METHODS, read_config
from lorafleet.models.adapter.registration.targets import Targets
from lorafleet.models.errors import AdapterError


@pytest.mark.parametrize("peft_type", METHODS)
def test_every_field_of_the_installed_peft_is_classified(peft_type):
    """Read what a new field does in PEFT. Then serve it, or list it as unserved or ignored."""
    method = METHODS[peft_type]
    fields = {field.name for field in dataclasses.fields(PEFT_TYPE_TO_CONFIG_MAPPING[peft_type])}
    lists = (method.read_names(), method.UNSERVED, method.IGNORED)
    assert fields - set(Targets.model_fields).union(*lists) == set()
    assert len(set().union(*lists)) == sum(map(len, lists))
    assert {*method.UNSERVED, *method.IGNORED} <= fields


def test_every_other_method_is_refused_by_name(tmp_path):
    others = {peft_type.value for peft_type in PEFT_TYPE_TO_CONFIG_MAPPING} - METHODS.keys()
    assert {"LOHA", "VERA", "PREFIX_TUNING"} <= others
    for peft_type in others:
        (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": peft_type}))
        with pytest.raises(AdapterError, match=f"peft_type is {peft_type},"):
            read_config(tmp_path)
