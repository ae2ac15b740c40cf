"""User ids, and the randomization unit that arms, live lift and the bootstrap share."""

import hashlib

from stream_app.batch import Batch
from stream_app.messages.coercion import MISSING_WORDS, to_id

PLACEHOLDER_USER_IDS = MISSING_WORDS | {
    *("anonymous", "anon", "guest", "unknown", "none", "nil", "undefined", "(not set)", "<na>", "<nil>"),
    *("0", "0.0", "-1", "-1.0", "-", "false", "00000000-0000-0000-0000-000000000000"),
}
"""What producers send for a logged-out user, in lower case."""


def normalize_user_id(value: object) -> str | None:
    """Return `value` as a user id, or None if it is missing, a placeholder or not a scalar."""
    if not isinstance(value, str | int | float):
        return None
    user_id = to_id(value)
    return None if user_id.strip().lower() in PLACEHOLDER_USER_IDS else user_id


def hash_user_id(user_id: str) -> str:
    """Return a hexadecimal digest of `user_id`, for the tombstone of a user who has been erased."""
    return hashlib.blake2b(user_id.encode(errors="replace"), digest_size=16, person=b"forget").hexdigest()


def get_randomization_unit(user_id: str | None, search_id: str) -> str:
    """Return `user_id`, or `search_id` if `user_id` is None or a placeholder."""
    return search_id if user_id is None or user_id.strip().lower() in PLACEHOLDER_USER_IDS else user_id


def get_randomization_units(batch: Batch) -> list[str]:
    """Return [search]: the randomization unit of each search of `batch`."""
    return list(map(get_randomization_unit, batch.user_ids, batch.search_ids, strict=True))
