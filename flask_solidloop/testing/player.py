"""Stands in for the model, the tools and the people of an exported conversation."""

from collections.abc import Collection, Iterator

from flask_solidloop.content import text_of
from flask_solidloop.engine.api.export import (
    AssistantMessage,
    Conversation,
    ExportedCall,
    UserMessage,
    content_of,
    is_turn,
)
from flask_solidloop.errors import ConfigurationError, Pause, did_you_mean
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Call, Reply, Usage
from flask_solidloop.mcp.questions import Question
from flask_solidloop.middleware.stack import Next
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.store.models import Loop, ToolCall
from flask_solidloop.store.states import CallStatus, Reason
from flask_solidloop.testing.script import script

BY = "playback"
_REJECTED = "A person rejected the call."


class Player:
    """It finds its place in the file from the loop's own rows, so a repeated step does no harm."""

    def __init__(self, conversation: Conversation, run_tools: bool | Collection[str]) -> None:
        self._root, self._root_id = conversation, 0
        called = set(_tool_names(conversation))
        named = [run_tools] if isinstance(run_tools, str) else run_tools
        self._real = called if named is True else set(named or ())
        for name in self._real - called:
            raise ConfigurationError(
                f"The file has no call of {name!r}. {did_you_mean(name, called)}"
            )

    def begin(self, loop: Loop) -> None:
        self._root_id = loop.id
        _send_next(loop, self._root, turns=0)

    def answer_turn(self, turn: Turn, call_next: Next[Turn]) -> None:
        """A middleware that scripts the file's next reply, so that the dialect still runs."""
        if (conversation := self._conversation_of(turn.loop)) is None:
            return call_next(turn)
        taken, answers = _turns_taken(turn.loop), _replies(conversation)
        if turn.is_compaction:
            reply = Reply(conversation.summary or "The file has no summary.")
        elif taken < len(answers):
            answer = answers[taken]
            calls = [Call("", call.name, call.arguments) for call in answer.calls]
            usage = Usage(answer.tokens_prompt, answer.tokens_completion)
            reply = Reply(
                answer.text, answer.reasoning, calls, usage=usage if usage.prompt else None
            )
            if calls and all(call.status is not CallStatus.CANCELLED for call in answer.calls):
                _send_next(turn.loop, conversation, taken + 1)  # The user wrote in mid-run.
        else:
            raise Pause("The exported conversation has no reply for this turn.")
        replies = script(type(turn.agent)).replies
        replies.appendleft(reply)
        try:
            return call_next(turn)
        finally:
            if replies and replies[0] is reply:  # A layer has answered in the model's place.
                replies.popleft()

    def answer_call(self, run: ToolRun, call_next: Next[ToolRun]) -> None:
        """A middleware that gives the file's result, which has passed the other layers already."""
        if run.name in self._real or run.is_replay or self._conversation_of(run.loop) is None:
            return call_next(run)
        if (stored := self._stored(run.tool_call)) and stored.hands_over:
            return call_next(run)
        if stored is None or stored.result is None or stored.status is CallStatus.CANCELLED:
            run.ctx.defer()
        run.result = content_of(stored.result)
        run.is_error = stored.status is not CallStatus.COMPLETED
        return None

    def act_as_people(self, loop: Loop) -> bool:
        """Do the next thing that a person did to this loop or a child. `False` if there is none."""
        if (conversation := self._conversation_of(loop)) is None:
            return False
        if any(map(self.act_as_people, loop.children)) or any(map(self._decide, loop.tool_calls)):
            return True
        taken = _turns_taken(loop)
        if loop.reason is Reason.MAX_STEPS and taken < len(_replies(conversation)):
            loop.resume()
            return True
        return (
            loop.status.has_ended and not loop.parent_id and _send_next(loop, conversation, taken)
        )

    def _decide(self, call: ToolCall) -> bool:
        if call.is_answer:
            return self._decide_held_answer(call)
        is_parked = call.status in (
            "awaiting_approval",
            "awaiting_answer",
            "interrupted",
            "deferred",
        )
        if not is_parked or (stored := self._stored(call)) is None:
            return False
        if call.question and _answer(call, call.question, stored):
            return True
        told = text_of(content_of(stored.result or ""))
        if call.status is CallStatus.AWAITING_APPROVAL and stored.approved and not call.decided_by:
            edit = stored.edited_arguments if call.name in self._real else None
            call.approve(by=BY, arguments=parse_arguments(edit) if edit else None)
        elif stored.status is CallStatus.CANCELLED:
            root = call.loop
            while root.parent:
                root = root.parent
            root.stop()
        elif call.status is CallStatus.AWAITING_APPROVAL and stored.status is CallStatus.REJECTED:
            call.reject(told.removeprefix(_REJECTED).strip(), by=BY)
        elif call.status is not CallStatus.DEFERRED or stored.result is None:
            return False  # An interrupted call is left for the test to see.
        elif stored.status is CallStatus.COMPLETED:
            call.complete(content_of(stored.result))
        else:
            call.fail(told)
        return True

    def _decide_held_answer(self, call: ToolCall) -> bool:
        conversation = self._conversation_of(call.loop)
        if conversation is None or call.status is not CallStatus.AWAITING_APPROVAL:
            return False
        released = _replies(conversation)[_turns_taken(call.loop)].released
        if released:
            call.approve(by=BY)
        elif released is False:
            call.reject("", by=BY)
        return released is not None

    def _conversation_of(self, loop: Loop) -> Conversation | None:
        if loop.id == self._root_id or loop.parent is None:
            return self._root if loop.id == self._root_id else None
        callers = (call for call in loop.parent.tool_calls if call.child_id == loop.id)
        stored = next(map(self._stored, callers), None)
        if stored is None:
            return None
        # A child that the file lacks has no turns, so it pauses and reaches no model.
        return stored.child or Conversation(format=1, agent=loop.agent, messages=[])

    def _stored(self, call: ToolCall) -> ExportedCall | None:
        conversation = self._conversation_of(call.loop)
        stored = (
            [each for answer in _replies(conversation) for each in answer.calls]
            if conversation
            else []
        )
        number = [each for each in call.loop.tool_calls if not each.is_answer].index(call)
        return stored[number] if number < len(stored) else None


def _answer(call: ToolCall, question: Question, stored: ExportedCall) -> bool:
    """An answer counts only for the words that it was given to, and only once."""
    given = next((each for each in stored.answers if each.get("message") == question.message), None)
    if given is None or question.error:
        return False
    if "value" in given:
        call.answer(given["value"], by=BY)
    else:
        call.decline(by=BY)
    return True


def _replies(conversation: Conversation) -> list[AssistantMessage]:
    return [each for each in conversation.messages if isinstance(each, AssistantMessage)]


def _tool_names(conversation: Conversation) -> Iterator[str]:
    for call in (call for answer in _replies(conversation) for call in answer.calls):
        yield call.name
        yield from _tool_names(call.child) if call.child else ()


def _turns_taken(loop: Loop) -> int:
    return sum(map(is_turn, loop.messages))


def _send_next(loop: Loop, conversation: Conversation, turns: int) -> bool:
    """Send what the user wrote after so many turns. Returns whether any of it was new."""
    messages = conversation.messages
    places = [0, *(i for i, each in enumerate(messages) if isinstance(each, AssistantMessage))]
    start = places[turns] + 1 if turns < len(places) else len(messages)
    known = {message.key for message in (*loop.messages, *loop.pending_messages)}
    has_sent = False
    for index, message in enumerate(messages[start:], start):
        if not isinstance(message, UserMessage):
            break
        if (key := f"{BY}-{index}") not in known:
            loop.send(content_of(message.content), key=key)
            has_sent = True
    return has_sent
