"""The target of skewed routing."""


def find_shares(experts: int, top_k: int) -> list[float]:
    """Each expert's share of the rows under Zipf's law with exponent 1, the busiest first.

    A token chooses an expert at most once, so no share can exceed 1 / k. The experts below that
    cap divide the rest in proportion to 1 / rank.
    """
    weights = [1 / rank for rank in range(1, experts + 1)]
    capped = 0
    while True:
        scale = (1 - capped / top_k) / sum(weights[capped:])
        if scale * weights[capped] <= 1 / top_k or capped == top_k - 1:
            return [1 / top_k] * capped + [scale * weight for weight in weights[capped:]]
        capped += 1
