"""What becomes of a loop's answer: it is final, goes back to the model, or waits for a person.

A held answer is a hidden message with a call that stands for it, so it is approved as any call is.
"""

from flask_solidloop.agent import overrides
from flask_solidloop.content import Content, text_of
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.store.queries import messages
from flask_solidloop.store.queries.rows import CallRow, LoopRow
from flask_solidloop.store.states import CallStatus


def make_final(change: Change, loop: LoopRow, message_id: int) -> None:
    loop.answer_id = message_id
    agent = change.runtime.agents.get(loop.agent)
    loop.owes_output = agent is None or overrides(agent, "on_output")


def ask_to_revise(change: Change, loop: LoopRow, why: str) -> None:
    transitions.add_user_message(change, loop, why, meta={"generated": True})


def end_hold(change: Change, call: CallRow, why: Content) -> None:
    """The call of a held answer has closed. After a stop, the answer stays hidden."""
    loop, is_released = change.loops[call.loop_id], call.status is CallStatus.COMPLETED
    if call.status is CallStatus.CANCELLED:
        return
    # It gets a new place, since viewers have read past its own.
    shown = {"position": transitions.take_position(loop), "hidden": False}
    messages.update(change.writes, call.message_id, passed_check=is_released, **shown)
    change.new_messages.append((loop, call.message_id))
    if is_released:
        make_final(change, loop, call.message_id)
    else:
        ask_to_revise(change, loop, f"{text_of(why)} The user has not seen it. Answer again.")
