"""LangGraph's own contract for a checkpointer."""

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.capabilities import Capability

from chatkeep_langchain import ChatkeepSaver


@pytest.mark.parametrize("capability", [capability.value for capability in Capability])
async def test_the_saver_conforms(store, capability):
    @checkpointer_test(name="chatkeep")
    async def saver():
        yield ChatkeepSaver(store)

    result = (await validate(saver, capabilities={capability})).results[capability]

    assert result.failures == []
    assert result.detected and result.passed and result.tests_passed > 0
