import triton

from lorax_server.kernels.constants import cdiv, constants, next_power_of_2


def test_rounding_is_tritons():
    for count in [*range(1, 1030), 18_944, 128_256, 2**31]:
        assert next_power_of_2(count) == triton.next_power_of_2(count)
        assert [cdiv(count, each) for each in (1, 3, 64)] == [triton.cdiv(count, each) for each in (1, 3, 64)]


def test_constants_are_shared_only_within_a_type():
    assert constants(7, 0.5)[0] is constants(7, 0.5)[0]
    assert [type(constants(value)[0].value) for value in (1, 1.0, True)] == [int, float, bool]
