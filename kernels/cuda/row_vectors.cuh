// Finding a row's modulation or gate.
#pragma once
#include "arguments.cuh"

INLINE const Scalar* vector_of(const RowVectors& vectors, u32 row) {
    if (!vectors.data) return nullptr;
    return vectors.data + u64(vectors.index ? __ldg(vectors.index + row) : row / vectors.rows) * vectors.stride;
}
