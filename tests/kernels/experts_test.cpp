#include <random>

#include <catch2/catch_test_macros.hpp>

#include "support/tensors.hpp"
#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/matmul/packed_matrix.hpp>

namespace troupe::test {

TEST_CASE("the experts' ops equal a product with each row's own matrix, whatever the batch") {
  for (unsigned seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    at::manual_seed(seed);
    const auto up_to = [&](unsigned most) { return static_cast<std::int64_t>(1 + random() % most); };
    const std::int64_t experts = up_to(9), top_k = up_to(experts), rows = up_to(seed % 10 == 0 ? 1000 : 20);
    const std::int64_t inputs = up_to(70), outputs = up_to(seed % 10 == 1 ? 1000 : 70);
    const auto x = at::randn({rows, inputs}), matrices = at::randn({experts, outputs, inputs});
    // The first experts get most rows, and the last often none.
    const auto choices = std::get<1>(at::randn({rows, experts}).sub(at::arange(experts)).topk(top_k));
    const auto own = matrices.index_select(0, choices.flatten()).view({rows, top_k, outputs, inputs}).to(at::kDouble);
    const auto wanted = at::einsum("ri,rkoi->ro", {x.to(at::kDouble), own}).to(at::kFloat);

    const Dispatch dispatch(choices, experts);
    const auto sorted = dispatch.spread(x), results = grouped_product(sorted, matrices.mT(), dispatch.ends());
    REQUIRE(dispatch.combine(results).allclose(wanted, 1e-4, 1e-4));
    REQUIRE(plain::grouped_product(sorted, matrices.mT(), dispatch.ends()).allclose(results, 1e-4, 1e-4));

    const std::int64_t all = experts * outputs;
    PackedMatrix packed(all, inputs, at::empty({PackedMatrix::stored_values(all, inputs, at::kFloat, experts)}),
                        experts);
    packed.store(0, matrices.flatten(), false);
    const auto decoded = dispatch.combine(packed.multiply(sorted, dispatch.ends()));
    REQUIRE(decoded.allclose(wanted, 1e-4, 1e-4));
    const Dispatch alone(choices.slice(0, -1), experts);
    REQUIRE(alone.combine(packed.multiply(alone.spread(x.slice(0, -1)), alone.ends())).equal(decoded.slice(0, -1)));

    const auto dy = at::randn({rows, outputs}), sums = at::ones_like(matrices);
    add_grouped_gradient(sums, dispatch.spread(dy), sorted, dispatch.ends());
    const auto takes = at::one_hot(choices, experts).sum(1).to(at::kFloat);
    REQUIRE(sums.allclose(at::einsum("re,ro,ri->eoi", {takes, dy, x}).add(1), 1e-4, 1e-3));
  }
}

}  // namespace troupe::test
