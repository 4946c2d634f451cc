"""The move of the local search: a Kernighan-Lin chain of unit transfers between two partitions."""

from typing import NamedTuple

import numpy as np

from splits.budget import Budget
from splits.problem import SIZE, SizeLimits, SplitProblem, compute_cell_costs

POOL_NONZERO_COUNT = 8000  # in the rows of the units that one chain chooses from
MAX_NON_IMPROVING_MOVES = 6  # after its minimum cost, before a chain ends


class _Transfers(NamedTuple):
    """The candidate moves of a chain, as CSR rows over slots. A slot is an entry with a direction."""

    row_offsets: np.ndarray
    slot_indices: np.ndarray
    slot_columns: np.ndarray  # sorted
    load_deltas: np.ndarray  # 2 partitions × slots


class ChainSearch:
    """Holds an assignment and its load, and updates them one chain at a time."""

    def __init__(self, problem: SplitProblem, assignment: np.ndarray, rng: np.random.Generator, budget: Budget) -> None:
        self.problem = problem
        self.rng = rng
        self.budget = budget
        units = problem.units
        # An entry is a distinct (column, count) pair. There are few, so costs are computed per entry, not per unit.
        radix = units.data.max(initial=0) + 1
        entries, self._entry_indices = np.unique(units.indices * radix + units.data, return_inverse=True)
        self._entry_columns, self._entry_counts = np.divmod(entries, radix)
        self._has_class_penalties = problem.penalties[:SIZE].any()
        self._shuffled_units = np.tile(rng.permutation(problem.unit_count), 2)
        pool_unit_count = POOL_NONZERO_COUNT * problem.unit_count // max(units.nnz, 1)
        self._window_size = min(problem.unit_count, max(pool_unit_count, 50) * problem.partition_count // 2)
        self.reset_assignment(assignment)

    def reset_assignment(self, assignment: np.ndarray) -> None:
        self.assignment = assignment.copy()
        self.load = self.problem.compute_load(assignment)
        self.budget.spent_ticks += self.problem.units.nnz / 100

    def try_chain(self, column: int, pair: np.ndarray, weights: np.ndarray, max_cost_increase: float = 0.0) -> bool:
        """Move a unit with a count in `column` from partition `pair[0]` to `pair[1]`, then repeat the cheapest move.

        Apply the prefix of the chain that has the minimum cost, unless it adds more than `max_cost_increase`.
        Return whether the cost decreased.
        """
        from scipy import sparse

        problem = self.problem
        pool = self._sample_pool(column, pair)
        is_backward = self.assignment[pool] == pair[1]
        row_offsets, slot_indices, slot_columns, load_deltas = self._list_transfers(pool, is_backward)
        incidence = sparse.csr_array(
            (np.ones(len(slot_indices)), slot_indices, row_offsets), shape=(len(pool), len(slot_columns))
        )
        targets = problem.targets[pair].take(slot_columns, axis=1)
        slot_weights = weights[slot_columns]
        penalties = problem.penalties[slot_columns]
        first_size_slot = int(np.searchsorted(slot_columns, problem.size_column))
        unconstrained_sizes = self._get_unconstrained_sizes(*pair.tolist())

        load = self.load[pair]
        move_mask = np.zeros(len(pool))  # infinite for the units that have moved
        moves: list[int] = []
        cost_delta = 0.0
        best_cost_delta = np.inf
        best_length = 0
        best_load = load
        while len(moves) < min(len(pool), best_length + MAX_NON_IMPROVING_MOVES):
            load_before = load.take(slot_columns, axis=1)
            load_after = load_before + load_deltas
            if int(load[0, SIZE]) in unconstrained_sizes:
                slot_costs = slot_weights * np.abs(load_after - targets) - slot_weights * np.abs(load_before - targets)
            else:
                slot_costs = compute_cell_costs(load_after, targets, slot_weights, penalties)
                slot_costs -= compute_cell_costs(load_before, targets, slot_weights, penalties)
                if problem.size_limits:
                    slot_costs[:, first_size_slot:] += _compute_size_penalty_deltas(
                        problem.size_limits, pair, load[:, SIZE:], load_after[:, first_size_slot:]
                    )
            move_costs = incidence @ (slot_costs[0] + slot_costs[1]) + move_mask
            move = int(move_costs.argmin() if moves else is_backward.argmin())
            move_slots = slot_indices[row_offsets[move] : row_offsets[move + 1]]
            load[:, slot_columns[move_slots]] += load_deltas[:, move_slots]
            move_mask[move] = np.inf
            moves.append(move)
            cost_delta += move_costs[move]
            if cost_delta < best_cost_delta - problem.tolerance:
                best_cost_delta = cost_delta
                best_length = len(moves)
                best_load = load.copy()

        ticks_per_move = 15 + len(slot_indices) / 900 + len(slot_columns) / 100
        self.budget.spent_ticks += 130 + len(slot_indices) / 60 + len(moves) * ticks_per_move
        if best_cost_delta <= max_cost_increase + problem.tolerance:
            applied_moves = moves[:best_length]
            self.load[pair] = best_load
            self.assignment[pool[applied_moves]] = np.where(is_backward[applied_moves], *pair)
        return best_cost_delta < -problem.tolerance

    def _get_unconstrained_sizes(self, first: int, second: int) -> range:
        """Return the sizes of partition `first` at which no transfer to or from `second` can incur a penalty."""
        if self._has_class_penalties:
            return range(0)
        total_size = int(self.load[first, SIZE] + self.load[second, SIZE])
        max_unit_size = int(self._entry_counts[-1])
        min_size = 1
        max_size = total_size - 1
        limits = self.problem.size_limits
        if limits:
            min_size = max(min_size, int(limits.min_sizes[first]), total_size - int(limits.max_sizes[second]))
            max_size = min(max_size, int(limits.max_sizes[first]), total_size - int(limits.min_sizes[second]))
        return range(min_size + max_unit_size, max_size - max_unit_size + 1)

    def _sample_pool(self, column: int, pair: np.ndarray) -> np.ndarray:
        """Return random units of the two partitions. Those that were sampled for their count in `column` are first."""
        nonzero_units = self.problem.get_nonzero_units(column)
        sample_size = min(len(nonzero_units), self._window_size // 8 + 50)
        nonzero_units = self.rng.choice(nonzero_units, sample_size, replace=False)
        window_start = self.rng.integers(self.problem.unit_count)
        other_units = self._shuffled_units[window_start : window_start + self._window_size]
        is_sampled = np.zeros(self.problem.unit_count, bool)
        is_sampled[nonzero_units] = True
        pool = np.concatenate([nonzero_units, other_units[~is_sampled[other_units]]])
        partitions = self.assignment[pool]
        return pool[(partitions == pair[0]) | (partitions == pair[1])]

    def _list_transfers(self, pool: np.ndarray, is_backward: np.ndarray) -> _Transfers:
        """Return the load changes of moving each unit of `pool` to the other partition of the pair."""
        row_starts = self.problem.units.indptr[pool]
        row_lengths = self.problem.units.indptr[pool + 1] - row_starts
        row_offsets = np.concatenate([[0], row_lengths.cumsum()])
        data_indices = np.repeat(row_starts - row_offsets[:-1], row_lengths) + np.arange(row_offsets[-1])
        slot_keys = 2 * self._entry_indices[data_indices] + np.repeat(is_backward, row_lengths)
        slot_by_key = np.bincount(slot_keys)
        unique_keys = np.flatnonzero(slot_by_key)
        slot_by_key[unique_keys] = np.arange(len(unique_keys))
        entries, is_slot_backward = np.divmod(unique_keys, 2)
        load_deltas = np.outer([-1, 1], self._entry_counts[entries] * (1 - 2 * is_slot_backward))
        return _Transfers(row_offsets, slot_by_key[slot_keys], self._entry_columns[entries], load_deltas)


def _compute_size_penalty_deltas(
    limits: SizeLimits, pair: np.ndarray, sizes_before: np.ndarray, sizes_after: np.ndarray
) -> np.ndarray:
    """Return the change in the size penalty of the two partitions of `pair`, as 2 × slots."""
    pair_limits = SizeLimits(limits.min_sizes[pair, None], limits.max_sizes[pair, None], limits.penalty)
    return limits.penalty * (pair_limits.measure_violation(sizes_after) - pair_limits.measure_violation(sizes_before))
