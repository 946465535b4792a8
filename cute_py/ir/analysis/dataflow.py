"""Forward dataflow analysis over structured statements, with a fixed point at each loop."""

from typing import Generic, TypeVar

from cute_py.ir.statements import Block, Exit, For, If, Label, Labelled, Statement

State = TypeVar("State")


class ForwardAnalysis(Generic[State]):
    """Carries a state along every path of a body. A subclass gives `transfer` and `join`.

    States are never changed in place, and `==` tells when a loop has converged. A statement in a
    loop may be visited several times, and its last visit has the final state. Unreachable
    statements are not visited.
    """

    def __init__(self) -> None:
        self._exits: dict[Label, State | None] = {}
        self._loop_heads: dict[Label, State] = {}

    def transfer(self, statement: Statement, state: State) -> State:
        """Return the state after a statement. One with bodies is visited before them."""
        raise NotImplementedError

    def join(self, first: State, second: State) -> State:
        """Return the state where two paths meet."""
        raise NotImplementedError

    def enter(self, statement: If | Labelled, state: State, arm: int) -> State:
        """Return the state at the start of one of the bodies of `statement`."""
        return state

    def leave(self, statement: If | Labelled, before: State, after: State) -> State:
        """Return the state after `statement`, where its paths have met as `after`."""
        return after

    def after_exit(self, state: State) -> State | None:
        """Return the state with which some threads go on past an `Exit`, or None if all jump."""
        return None

    def revisit(self) -> None:
        """Forget what was cached of expressions, since a loop is about to be visited again."""

    def run(self, body: list[Statement], state: State) -> State | None:
        """Return the state at the end of `body`, or None if no path leads there."""
        for statement in body:
            after = self._statement(statement, self.transfer(statement, state))
            if after is None:
                return None
            state = after
        return state

    def _statement(self, statement: Statement, state: State) -> State | None:
        if isinstance(statement, Exit):
            self._exits[statement.label] = self._merge(self._exits.get(statement.label), state)
            return self.after_exit(state)
        if isinstance(statement, If):
            then = self.run(statement.then, self.enter(statement, state, 0))
            otherwise = self.run(statement.otherwise, self.enter(statement, state, 1))
            after = self._merge(then, otherwise)
        elif isinstance(statement, Labelled):
            end = self._labelled(statement, self.enter(statement, state, 0))
            after = self._merge(end, self._exits.pop(statement.label, None))
        elif statement.body_fields:
            return self.run(statement.bodies[0], state)
        else:
            return state
        return None if after is None else self.leave(statement, state, after)

    def _labelled(self, statement: Labelled, entry: State) -> State | None:
        """Return the state of the paths that leave `statement` without an `Exit`."""
        if isinstance(statement, Block):
            return self.run(statement.body, entry)
        # Starting from the last fixed point keeps nested loops from taking exponential time.
        head = self.join(entry, self._loop_heads.get(statement.label, entry))
        while True:
            end = self.run(statement.body, head)
            widened = head if end is None else self.join(head, end)
            if widened == head:
                break
            head = widened
            self.revisit()
        self._loop_heads[statement.label] = head
        return head if isinstance(statement, For) else None

    def _merge(self, first: State | None, second: State | None) -> State | None:
        if first is None or second is None:
            return second if first is None else first
        return self.join(first, second)
