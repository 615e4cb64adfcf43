"""Padding, fill and repeated batch-mates of the training plan, on 100,000 rows, a 400 s cap and 8 ranks.

python scripts/benchmark_plan.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.plans import LENGTH_SHAPES, large_plan_figures, step_figures


def main():
    print(f"{'lengths':<14}{'alpha':>6}{'padding':>9}{'fill':>8}{'repeated pairs':>16}")
    for shape in LENGTH_SHAPES:
        for alpha in (1.0, 0.5):
            padding, fill, _, repeated = large_plan_figures(shape, alpha)
            pairs = f"{repeated:.1%}" if alpha == 1 else ""
            print(f"{shape:<14}{alpha:>6}{padding:>9.2%}{fill:>8.1%}{pairs:>16}")
    print(f"\n{'option':<28}{'padding':>9}{'token padding':>15}{'wait':>8}")
    for option in (
        {},
        {"token_groups": 4},
        {"quadratic_seconds": 30},
        {"balance_ranks": True},
        {"costliest_first": True},
    ):
        padding, token_padding, wait = step_figures(**option)
        print(f"{option!s:<28}{padding:>9.2%}{token_padding:>15.1%}{wait:>8.1%}")


if __name__ == "__main__":
    main()
