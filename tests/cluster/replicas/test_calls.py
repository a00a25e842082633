"""Calls to replicas from a gateway that Ray Serve runs."""

from contextvars import copy_context
from unittest.mock import Mock

from ray.serve._private.default_impl import get_request_metadata
from ray.serve.context import _set_request_context

from lorafleet.cluster.replicas.calls import remote


def test_calls_made_for_one_http_request_have_ids_of_their_own():
    def call_twice():
        _set_request_context(_internal_request_id="outer")
        return {remote(method, replica=name).internal_request_id for name in "ab"}

    method = Mock(remote=lambda replica: get_request_metadata(Mock(), Mock()))
    assert len(copy_context().run(call_twice)) == 2
