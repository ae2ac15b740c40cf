"""A vectorized evaluator of LightGBM's text models, so that serving neither imports nor calls LightGBM.

Rows are evaluated in blocks. Each row's state is the token of the node that it has reached, or a leaf value. A split
replaces its own token by a child's in all rows at once, with no branch and no gather.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.batch import Floats, Ints
from stream_app.jit.kernel import kernel, kernel_helper

type _Reals = NDArray[np.floating[Any]]

_BLOCK_ROWS = 256
_UNROLLED_ROWS = 32  # a block is padded to a multiple of this, so that no loop ends in scalar iterations
_TOKEN_UNIT = 2.0**100  # node n has the token (n + 1) times this, which is beyond any leaf value
_MISSING_LEFT, _MISSING_RIGHT, _CATEGORICAL = range(3)
_FEATURE, _KIND, _BITSET_START, _BITSET_STOP = range(4)  # the columns of `_splits`
_THRESHOLD, _TOKEN, _LEFT, _RIGHT = range(4)  # the columns of `_constants`
_CATEGORICAL_FLAG, _DEFAULT_LEFT_FLAG, _ZERO_MISSING_FLAG, _NAN_MISSING_FLAG = 1, 2, 4, 8  # in `decision_type`


class TreeEnsemble:
    """The trees of `model_text`, which may be empty. Raises ValueError if it is malformed.

    With `dtype` float64, predictions equal LightGBM's raw scores. With float32, which is twice as fast, they equal
    its scores for inputs rounded to float32, up to the rounding of leaf values.
    """

    def __init__(self, model_text: str, dtype: type[np.floating[Any]] = np.float64) -> None:
        header, *trees = map(_parse_section, model_text.partition("\nend of trees")[0].split("\nTree="))
        try:
            self.output_count = int(header["num_tree_per_iteration"][0]) if trees else 1
            bitsets: list[int] = []
            tables = [_parse_tree(tree, bitsets) for tree in trees]
            self._bitsets = np.array(bitsets, np.uint32)
        except (KeyError, IndexError, OverflowError) as error:
            raise ValueError(f"malformed LightGBM model: {error!r}") from None
        self.tree_count = len(trees)
        self._tree_offsets = np.cumsum([0, *(len(splits) for splits, _, _ in tables)])
        self._splits = np.array([row for splits, _, _ in tables for row in splits], np.int64).reshape(-1, 4)
        constants = np.array([row for _, rows, _ in tables for row in rows]).reshape(-1, 4)
        self._node_values = [values for _, _, values in tables]
        with np.errstate(over="ignore"):
            self._constants = constants.astype(dtype)
            rounded_up = self._constants[:, _THRESHOLD] > constants[:, _THRESHOLD]
            self._constants[rounded_up, _THRESHOLD] = np.nextafter(self._constants[rounded_up, _THRESHOLD], -np.inf)
        features = self._splits[:, _FEATURE]
        used_features, counts = np.unique(features[features >= 0], return_counts=True)
        self.split_counts: dict[int, int] = dict(zip(used_features.tolist(), counts.tolist(), strict=True))
        self.used_features: list[int] = used_features.tolist()
        self._splits[:, _FEATURE] = np.searchsorted(used_features, features)
        if self.output_count < 1 or self.tree_count % self.output_count:
            raise ValueError(f"expected trees for {self.output_count} outputs, got {self.tree_count} trees")

    def predict(self, values: Floats) -> Floats:
        """Return [output, row] for the C-contiguous `values` [feature, row] of `used_features`."""
        return self._predict_with(values, self._constants)

    def compute_contributions(self, values: Floats, groups: list[int]) -> dict[int, Floats]:
        """Return [output, row] for each distinct entry of `groups` [used feature]. They sum to `predict(values)`.

        A split is credited with the change of the node value along the row's path (Saabas's method).
        """
        contributions = {}
        for group in dict.fromkeys(groups):
            constants, is_member = self._constants.copy(), np.equal([*groups, groups[0]], group)
            for start, node_values in zip(self._tree_offsets.tolist(), self._node_values, strict=False):
                path_sums = [0.0] * len(node_values)
                for node, node_value in enumerate(node_values):
                    is_credited = is_member[self._splits[start + node, _FEATURE]]
                    for side in (_LEFT, _RIGHT):
                        state = float(constants[start + node, side])
                        child = int(state / _TOKEN_UNIT) - 1
                        change = (node_values[child] if child > 0 else state) - node_value
                        if child > 0:
                            path_sums[child] = path_sums[node] + is_credited * change
                        else:
                            constants[start + node, side] = path_sums[node] + is_credited * change
            contributions[group] = self._predict_with(values, constants)
        return contributions

    def _predict_with(self, values: Floats, constants: _Reals) -> Floats:
        if len(values) != len(self.used_features):
            raise ValueError(f"expected {len(self.used_features)} features, got {len(values)}")
        return _predict(values, self._tree_offsets, self._splits, constants, self._bitsets, self.output_count)


def _parse_section(text: str) -> dict[str, list[str]]:
    return {key: value.split() for key, _, value in (line.partition("=") for line in text.splitlines())}


def _parse_tree(
    tree: dict[str, list[str]], bitsets: list[int]
) -> tuple[list[list[int]], list[list[float]], list[float]]:
    """Return a tree's rows of `_splits` and `_constants`, and its node values. Appends to `bitsets`."""
    leaves = [float(value) for value in tree["leaf_value"]]
    if not all(abs(value) < _TOKEN_UNIT / 2 for value in leaves):
        raise ValueError("a leaf value of the LightGBM model is not finite")
    if len(leaves) == 1:
        return [[-1, _MISSING_LEFT, 0, 0]], [[0.0, _TOKEN_UNIT, leaves[0], leaves[0]]], [0.0]
    splits, constants = [], []
    for node in range(len(leaves) - 1):
        flags, threshold, start = int(tree["decision_type"][node]), float(tree["threshold"][node]), len(bitsets)
        if flags & _CATEGORICAL_FLAG:
            first, last = (int(tree["cat_boundaries"][int(threshold) + side]) for side in (0, 1))
            bitsets += map(int, tree["cat_threshold"][first:last])
            kind, threshold = _CATEGORICAL, 0.5
        elif flags & _ZERO_MISSING_FLAG:
            raise ValueError("LightGBM's zero_as_missing is not supported")
        else:  # a feature that had no NaN in training reads NaN as 0
            missing_left = flags & _DEFAULT_LEFT_FLAG if flags & _NAN_MISSING_FLAG else threshold >= 0
            kind = _MISSING_LEFT if missing_left else _MISSING_RIGHT
        children = (int(tree[side][node]) for side in ("left_child", "right_child"))
        states = [leaves[~child] if child < 0 else (child + 1) * _TOKEN_UNIT for child in children]
        splits.append([int(tree["split_feature"][node]), kind, start, len(bitsets)])
        constants.append([threshold, (node + 1) * _TOKEN_UNIT, *states])
    return splits, constants, [0.0, *map(float, tree["internal_value"][1:])]


@kernel
def _predict(
    values: Floats, tree_offsets: Ints, splits: Ints, constants: _Reals, bitsets: NDArray[np.uint32], output_count: int
) -> Floats:
    outputs = np.empty((output_count, values.shape[1]))
    width = _pad_row_count(min(_BLOCK_ROWS, values.shape[1])) + _UNROLLED_ROWS
    block, sums = np.zeros((len(values) + 3, width), constants.dtype), np.empty((output_count, width))
    for start in range(0, values.shape[1], _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, values.shape[1] - start)
        for feature in range(len(values)):
            _copy_values(values[feature, start : start + row_count], block[feature])
        _predict_block(block, _pad_row_count(row_count), tree_offsets, splits, constants, bitsets, sums)
        for output in range(output_count):
            _copy_values(sums[output, :row_count], outputs[output, start:])
    return outputs


@kernel_helper
def _pad_row_count(row_count: int) -> int:
    return (row_count + _UNROLLED_ROWS - 1) // _UNROLLED_ROWS * _UNROLLED_ROWS


@kernel_helper
def _copy_values(source: _Reals, target: _Reals) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@kernel_helper
def _predict_block(
    block: _Reals,
    row_count: int,
    tree_offsets: Ints,
    splits: Ints,
    constants: _Reals,
    bitsets: NDArray[np.uint32],
    sums: Floats,
) -> None:
    """Write `sums` [output, row]. `block` has a row for each feature, then three of scratch space."""
    # Two state rows alternate. An update in place compiles to masked stores, which are five times slower on AMD.
    goes_right, states, next_states = block[len(block) - 3], block[len(block) - 2], block[len(block) - 1]
    for row in range(row_count):
        states[row] = _TOKEN_UNIT
    for output in range(len(sums)):
        totals = sums[output]
        for row in range(row_count):
            totals[row] = 0.0
        for tree in range(output, len(tree_offsets) - 1, len(sums)):
            for split in range(tree_offsets[tree], tree_offsets[tree + 1]):
                column, kind = block[splits[split, _FEATURE]], splits[split, _KIND]
                threshold, token = constants[split, _THRESHOLD], constants[split, _TOKEN]
                left, right = constants[split, _LEFT], constants[split, _RIGHT]
                if kind == _CATEGORICAL:
                    bitset = bitsets[splits[split, _BITSET_START] : splits[split, _BITSET_STOP]]
                    _mark_absent_categories(column, row_count, bitset, goes_right)
                    column = goes_right
                if kind == _MISSING_RIGHT:
                    for row in range(row_count):
                        child, state = left if column[row] <= threshold else right, states[row]
                        next_states[row] = child if state == token else state
                else:
                    for row in range(row_count):
                        child, state = right if column[row] > threshold else left, states[row]
                        next_states[row] = child if state == token else state
                states, next_states = next_states, states
            for row in range(row_count):
                totals[row] += states[row]
                states[row] = _TOKEN_UNIT


@kernel_helper
def _mark_absent_categories(column: _Reals, row_count: int, bitset: NDArray[np.uint32], absent: _Reals) -> None:
    """Set `absent` to 0 where the category in `column` is in `bitset`, and to 1 elsewhere and for NaN."""
    for row in range(row_count):
        absent[row] = 1
    for word_index in range(len(bitset)):
        word, first = bitset[word_index], np.float32(32 * word_index)
        for row in range(row_count):
            bit = column[row] - first
            in_word = (bit >= np.float32(0)) & (bit < np.float32(32))
            mask = np.uint32(np.uint32(1) << np.uint32(np.int32(bit if in_word else np.float32(0)) & 31))
            absent[row] *= np.float32(0) if in_word & (np.uint32(word & mask) != np.uint32(0)) else np.float32(1)
