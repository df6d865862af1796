# ruff: noqa: F821


def seconds_until_allowed(customer):
    return 0


def check():
    orders.tool(lambda: "Paid by 4242424242421234.", name="payment")
    script(Support, call("payment"), "Done.")
    run_jobs()
    assert loop.tool_calls[0].result == "Paid by …1234."
    assert loop.messages[1].meta["tagged"]
