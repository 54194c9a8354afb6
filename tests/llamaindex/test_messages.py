import base64
import io
import math
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_index.core.base.llms.types import (
    AudioBlock,
    CacheControl,
    CachePoint,
    ChatMessage,
    CitableBlock,
    CitationBlock,
    DocumentBlock,
    ImageBlock,
    MessageRole,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    VideoBlock,
)
from llama_index.core.schema import ImageDocument
from llama_index.core.tools import ToolSelection

from chatkeep import CorruptMessage, InvalidInput, Message, ToolCall
from chatkeep_llamaindex import from_core, to_core

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(64))
PNG64 = base64.b64encode(PNG).decode()

texts = st.text(max_size=8) | st.sampled_from(["", "a\0b", "日本語", '{"a": 1}', "{}"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | texts
    | st.binary(max_size=4)
    | st.sampled_from(["\ud800", 10**400, Decimal("1.50"), UUID(int=7), datetime.now(UTC)]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
dicts = st.dictionaries(texts, values, max_size=2)
data = st.none() | st.sampled_from([PNG, b"", b"abcd", b"\xff\x00"])
urls = st.sampled_from([None, "https://example.invalid/a.png", f"data:image/png;base64,{PNG64}"])
text_blocks = st.builds(TextBlock, text=texts)
images = st.builds(ImageBlock, image=data, url=urls, detail=st.sampled_from([None, "low"]))
documents = st.builds(DocumentBlock, data=data, url=urls, title=st.none() | texts)
blocks = st.one_of(
    text_blocks,
    images,
    documents,
    st.builds(AudioBlock, audio=data, url=urls, format=st.sampled_from([None, "mp3", "mpeg"])),
    st.builds(VideoBlock, video=data, url=urls, fps=st.sampled_from([None, 2])),
    st.builds(ThinkingBlock, content=st.none() | texts, additional_information=dicts),
    st.builds(CachePoint, cache_control=st.builds(CacheControl, type=texts)),
    st.builds(
        ToolCallBlock, tool_call_id=st.none() | texts, tool_name=texts, tool_kwargs=dicts | texts
    ),
    st.builds(
        CitableBlock,
        title=texts,
        source=texts,
        content=st.lists(text_blocks | images | documents, max_size=2),
    ),
    st.builds(
        CitationBlock,
        title=texts,
        source=texts,
        cited_content=text_blocks | images,
        additional_location_info=st.just({"page": 1}),
    ),
)
keys = texts | st.sampled_from(["name", "tool_call_id", "tool_calls"])
messages = st.builds(
    lambda role, blocks, extras: ChatMessage(role=role, blocks=blocks, additional_kwargs=extras),
    st.sampled_from(MessageRole),
    st.lists(blocks, max_size=4),
    st.dictionaries(keys, values, max_size=3),
)


def through_database(store, *written):
    chat = store.conversation("c")
    chat.replace(list(map(to_core, written)))
    return list(map(from_core, chat.messages()))


@settings(max_examples=120)
@given(written=st.lists(messages, min_size=1, max_size=3))
def test_any_message_reads_back_equal(store, written):
    read = through_database(store, *written)
    assert read == written
    assert [list(m.additional_kwargs) for m in read] == [list(m.additional_kwargs) for m in written]


@pytest.mark.parametrize("role", [role.value for role in MessageRole])
def test_plain_text_is_the_cores_plain_message(role):
    assert to_core(ChatMessage(role=role, content="Hi")) == Message(role, "Hi")
    assert from_core(Message(role, "Hi")) == ChatMessage(role=role, content="Hi")


def test_read_messages_share_no_state():
    first, second = from_core(Message("user", "a")), from_core(Message("user", "a"))
    first.content = "changed"
    first.additional_kwargs["seen"] = True
    assert second.model_dump() == ChatMessage("a").model_dump()


def test_nan_survives(store):
    [read] = through_database(store, ChatMessage("x", additional_kwargs={"score": math.nan}))
    assert math.isnan(read.additional_kwargs["score"])


def test_text_and_media_are_stored_once_and_in_order(store, sql):
    thinking = ThinkingBlock(content="hmm", additional_information={"signature": "c2ln"})
    written = ChatMessage(
        [thinking, TextBlock(text="before"), ImageBlock(image=PNG), TextBlock(text="after")]
    )
    assert through_database(store, written) == [written]
    [(row,)] = sql("SELECT message_json FROM chat_messages")
    assert [row.count(piece) for piece in ("before", PNG64, "after", "hmm")] == [1, 1, 1, 1]


def test_a_stream_is_stored_as_its_bytes(store):
    [read] = through_database(store, ChatMessage([ImageBlock(image=io.BytesIO(PNG))]))
    assert read.blocks[0].resolve_image().read() == PNG


def test_a_file_that_has_gone_does_not_break_reading(store, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(PNG)
    written = ChatMessage([ImageBlock(path=path), DocumentBlock(path=str(path))])
    path.unlink()
    assert through_database(store, written) == [written]


def test_legacy_images_come_back_once_as_blocks(store):
    written = ChatMessage("see", additional_kwargs={"images": [ImageDocument(image=PNG64)]})
    [read] = through_database(store, written)
    assert ChatMessage.model_validate(read).blocks == [TextBlock(text="see"), ImageBlock(image=PNG)]


def test_images_that_no_block_holds_are_refused():
    written = ChatMessage("see")
    written.additional_kwargs["images"] = ["a.png"]
    with pytest.raises(InvalidInput, match=r"additional_kwargs\.images"):
        to_core(written)


@pytest.mark.parametrize(
    "call",
    [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}},
        {"id": "a", "type": "tool_use", "name": "f", "input": {"n": 1}},
        ToolSelection(tool_id="a", tool_name="f", tool_kwargs={"n": 1}),
    ],
)
def test_legacy_tool_calls_are_shared(call):
    stored = to_core(ChatMessage(role="assistant", additional_kwargs={"tool_calls": [call]}))
    assert stored.tool_calls == [ToolCall("f", {"n": 1}, "a")]
    assert from_core(stored).blocks == []


def test_what_cannot_be_stored_is_refused_by_name(store):
    class Rated(ChatMessage):
        stars: int = 5

    for bad, name in [
        (Rated("x"), "stars"),
        (ChatMessage("x", additional_kwargs={"handle": object()}), "handle"),
        ("x", "ChatMessage"),
    ]:
        with pytest.raises(InvalidInput, match=name):
            through_database(store, ChatMessage("fine"), bad)
    assert store.conversation("c").messages() == []


@pytest.mark.parametrize(
    "native",
    [
        {"blocks": 1},
        {"blocks": []},
        {"blocks": [{"block_type": "os.system"}]},
        {"blocks": [{"block_type": "text"}, {"block_type": "text"}]},
        {"blocks": [{"block_type": "text", "surprise": 1}]},
        {"blocks": [{"block_type": "image"}]},
        {"kwargs": [1]},
        {"role": "pirate"},
    ],
)
def test_a_row_of_the_wrong_shape_is_corrupt(native):
    with pytest.raises(CorruptMessage, match="row 7"):
        from_core(Message("user", "x", native={"llamaindex": native}, id=7))
