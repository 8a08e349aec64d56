from jaxls.comparison.flags import expand_candidates


def test_expand_candidates_with_value_lists_returns_distinct_combinations():
    assert expand_candidates("uniform, epsilon=0.05, 0.1,0.10") == ["uniform,epsilon=0.05", "uniform"]
    assert len(expand_candidates("mbls,margin=2,4,weight=0.2,0.3..0.4")) == 4
