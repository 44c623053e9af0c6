import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_w6a8.ops.tensor.terms import Term, hadamard, kronecker, of_matrix, stack

sizes, ranks = st.integers(1, 12), st.integers(1, 5)


def term(rows, columns, rank, **rest):
    return Term(torch.randn(rows, rank), torch.randn(rank, columns), **rest)


def dense(term):
    return term.scale * term.up @ term.down


@given(st.lists(st.tuples(sizes, sizes, ranks, sizes, sizes, st.floats(-2, 2)), min_size=1, max_size=5))
def test_a_stack_is_the_sum_of_its_terms(blocks):
    terms = [term(n, k, rank, row=row, column=column, scale=scale) for n, k, rank, row, column, scale in blocks]
    expected = torch.zeros(24, 25)
    for t in terms:
        expected[t.row : t.row + t.shape[0], t.column : t.column + t.shape[1]] += dense(t)
    branch = stack(terms, (24, 25), torch.float32, torch.device("cpu"))
    torch.testing.assert_close(branch.up @ branch.down, expected, atol=1e-4, rtol=1e-4)
    assert len(branch.down) % 8 == 0 and 0 <= len(branch.down) - sum(t.rank for t in terms) < 8


@given(sizes, sizes, ranks, ranks)
def test_products_of_terms(n, k, rank, other_rank):
    a, b, matrix = term(n, k, rank, scale=0.5), term(n, k, other_rank, scale=3.0), torch.randn(k, n)
    torch.testing.assert_close(dense(hadamard(a, b)), dense(a) * dense(b), atol=1e-4, rtol=1e-4)
    product = kronecker(of_matrix(matrix), b)
    torch.testing.assert_close(dense(product), torch.kron(matrix, dense(b)), atol=1e-4, rtol=1e-4)
    assert product.rank == min(n, k) * other_rank
