"""Routes: which policy serves a search, or whether it is skipped."""

import numpy as np

from stream_app.batch import Batch, Floats, Ints, SearchLog
from stream_app.config.definition import Definition, FieldValue
from stream_app.messages.coercion import encode_category, to_number
from stream_app.messages.rankings import Arm

UNROUTED = -1  # served by the definition's policy, or by an experiment
SKIP = -2


class Router:
    """Matches searches against the routes of `definition`."""

    def __init__(self, definition: Definition) -> None:
        #: Every declared policy. `route` returns indices into it.
        self.policies = list(definition.policies)
        #: The definition's policy, then those that a route names.
        self.served_policies = list(
            dict.fromkeys([definition.policy, *(route.policy for route in definition.routes if route.policy)])
        )
        self._policy_indices: dict[str | None, int] = {name: index for index, name in enumerate(self.policies)}
        rows = {name: row for row, name in enumerate(definition.context)}
        self._routes = [
            (
                [(rows[name], _encode_values(definition.context[name], values)) for name, values in route.when.items()],
                SKIP if route.skip else self._policy_indices[route.policy],
            )
            for route in definition.routes
        ]

    def is_active(self, batch: Batch) -> bool:
        """Return whether any search of `batch` can be other than UNROUTED."""
        return bool(self._routes) or batch.policies is not None

    def route(self, batch: Batch) -> Ints:
        """Return [search]: an index into `policies`, SKIP or UNROUTED.

        The first matching route decides. A search's own `policy` wins over it, if that policy is declared.
        """
        targets = np.full(len(batch), UNROUTED)
        for conditions, target in reversed(self._routes):
            matches = [(batch.context[row] == values).any(axis=0) for row, values in conditions]
            targets[matches[0] if len(matches) == 1 else np.logical_and.reduce(matches)] = target
        if batch.policies is not None:
            requested = np.array([self._policy_indices.get(name, UNROUTED) for name in batch.policies], np.int64)
            targets = np.where(requested == UNROUTED, targets, requested)
        return targets

    def count_unknown_policies(self, batch: Batch) -> int:
        """Return how many searches of `batch` name a `policy` that is not declared."""
        return sum(name is not None and name not in self._policy_indices for name in batch.policies or ())


def drop_skipped_searches(definition: Definition, log: SearchLog) -> SearchLog:
    """Return `log` without the searches that were served in the arm `skipped`, or that a route would skip."""
    is_skipped = Router(definition).route(log.batch) == SKIP
    if log.arms is not None:
        is_skipped |= log.arms == Arm.SKIPPED.value
    return log.take(np.flatnonzero(~is_skipped)) if is_skipped.any() else log


def select_own_searches(definition: Definition, log: SearchLog, default_policy: str) -> SearchLog:
    """Return the searches of `log` that the policy of `definition` serves.

    Those are its routes' searches, and the unrouted ones if it is `default_policy` or no route names it.
    """
    router = Router(definition)
    routed_policies = {route.policy for route in definition.routes}
    serves_unrouted = definition.policy == default_policy or definition.policy not in routed_policies
    targets, own_target = router.route(log.batch), router.policies.index(definition.policy)
    is_own = (targets == own_target) | ((targets == UNROUTED) & serves_unrouted)
    return log if is_own.all() else log.take(np.flatnonzero(is_own))


def _encode_values(kind: str, values: FieldValue | list[FieldValue]) -> Floats:
    """Return [value, 1], as `Batch.context` represents them."""
    encode = to_number if kind == "number" else encode_category
    return np.array([[encode(value)] for value in (values if isinstance(values, list) else [values])])
