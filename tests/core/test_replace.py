import pytest

from chatkeep import InvalidInput, Message, Revision, Trim
from tests.core.kit import at_once, reply, system, texts, transcript, turns, user


def ids(chat):
    return [message.id for message in chat.messages()]


def test_a_whole_list_reads_back_exactly(chat):
    wanted = [system("A"), system("B"), user("q"), system("A"), user("q")]
    chat.replace(wanted)
    assert (chat.messages(), chat.system_message().id) == (wanted, ids(chat)[0])
    chat.add(system("C"))
    assert texts(chat.messages()) == ["C", "B", "q", "A", "q"]


@pytest.mark.parametrize(
    "first", [user("q"), Message("system", "s", summary=True), Message("developer", "d")]
)
def test_only_a_leading_system_message_is_pinned(chat, first):
    chat.add(system("rules"))
    chat.replace([first, system("rules")])
    assert (chat.system_message(), len(transcript(chat))) == (None, 2)


def test_what_stays_keeps_its_row_and_what_leaves_is_compacted(chat):
    chat.add(turns(2))
    q0, _, q1, a1 = ids(chat)
    chat.replace([user("q0"), reply("edited"), reply("a1"), user("q1")])
    assert ids(chat) == [q0, transcript(chat)[-1].id, a1, q1]
    assert [m.text for m in transcript(chat) if m.compacted] == ["a0"]
    assert chat.add(user("next")) == 6
    assert texts(chat.messages()) == ["q0", "edited", "a1", "q1", "next"]


def test_of_equal_messages_each_keeps_to_its_neighbours(chat):
    chat.add([user("yes"), reply("a"), user("yes"), reply("b")])
    before = ids(chat)
    chat.replace([user("yes"), reply("b")])
    assert ids(chat) == before[2:]


def test_a_compacted_message_can_be_shown_again(chat):
    chat.add(turns(2))
    chat.replace([])
    assert chat.messages() == []
    chat.replace(transcript(chat))
    assert (chat.messages(), chat.info().message_count) == (turns(2), 4)


def test_an_edited_or_foreign_message_gets_a_row_of_its_own(store, chat):
    other = store.conversation("other")
    other.add(user("theirs"))
    chat.add(user("mine"))
    [edited] = chat.messages()
    edited.content = "changed"
    chat.replace([edited, *other.messages()])
    assert texts(transcript(chat)) == ["mine", "changed", "theirs"]


def test_a_refused_list_changes_nothing(chat):
    chat.add(turns(1))
    with pytest.raises(InvalidInput):
        chat.replace([user("fine"), Message("user", "x", metadata={"f": print})])
    assert transcript(chat) == chat.messages() == turns(1)


def test_concurrent_lists_never_mix(chat):
    assert at_once(4, lambda n: chat.replace(turns(3, 10 * n))) == [None] * 4
    assert chat.messages() in [turns(3, 10 * n) for n in range(4)]


def test_revise_reads_and_writes_in_one_step(chat):
    def count_up(messages):
        return Revision(visible=[user(str(int(messages[0].text) + 1))], erase=messages)

    chat.add(user("0"))
    at_once(6, lambda _: chat.revise(count_up))
    assert texts(transcript(chat)) == ["6"]
    chat.revise(lambda _: Revision(compacted=[reply("aside")]))
    assert (texts(chat.messages()), texts(transcript(chat))) == (["6"], ["6", "aside"])


def test_a_list_of_many_ranges(connect):
    store = connect()
    chat = store.conversation("c")
    chat.add(turns(1500))
    wanted = [m for n in reversed(range(1500)) for m in turns(1, n)]
    chat.replace(wanted)
    assert (chat.messages(), chat.window()) == (wanted, wanted[-20:])
    assert chat.compact(Trim()).messages == wanted[:-20]
    assert sum(m.compacted for m in transcript(chat)) == 2980
    assert [hit.message.compacted for hit in store.search("q", limit=2000)][-11:-9] == [True, False]


def test_a_message_that_a_revision_edits_in_place_is_stored(chat):
    def redact(messages):
        messages[0].content = "redacted"
        return Revision(messages)

    chat.add(turns(1))
    chat.revise(redact)
    assert texts(chat.messages()) == ["redacted", "a0"]
    assert texts(transcript(chat)) == ["q0", "a0", "redacted"]
