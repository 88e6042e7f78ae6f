def test_messages_are_unseen_until_commit_and_dropped_on_rollback(rsqldb):
    def command(*arguments, **given):
        return rsqldb(*arguments, "--data", "d", **given)

    kept, dropped = (command("produce", "t", "--transaction", stdin=text).out.strip() for text in ("a\nb\n", "c\n"))
    assert command("transactions", "list").out == f"{kept}\tt\t2\n{dropped}\tt\t1\n"
    command("transactions", "rollback", dropped)
    assert command("consume", "t").out == ""
    command("transactions", "commit", kept)
    assert command("consume", "t").out == "a\nb\n"
    assert "no open transaction" in command("transactions", "commit", dropped).err


def test_a_message_is_found_by_each_of_its_index_fields(rsqldb):
    lines = '{"order": 7, "user": "ann"}\n{"user": "bob"}\nnot json\n'
    rsqldb("produce", "t", "--data", "d", "--index-field", "order", "--index-field", "user", stdin=lines)
    for key, name in (("7", "ann"), ("bob", "bob")):
        (found,) = rsqldb("topic", "find", "t", "--data", "d", "--key", key, "--format", "jsonl").out.splitlines()
        assert name in found
