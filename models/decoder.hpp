#pragma once

#include <span>

#include <troupe/models/pass.hpp>

namespace troupe {

/// Returns the numbers as a tensor of int64.
at::Tensor indices_on(at::Device device, std::span<const std::int64_t> values);

/// Returns routes for so many rows that name no expert yet, as DeviceInput has them. It is undefined for a dense model.
at::Tensor blank_routes(const RoutingSpec& routing, std::int64_t rows, at::Device device);
/// Returns the routes on the host, as trajectories have them.
std::vector<std::uint16_t> routes_on_host(const at::Tensor& routes);

/// The one walk over the model, of trainer and sampler alike. It goes a stage at a time in both directions, with a
/// graph for each, so its caller can bring each stage's parameters just in time and take its gradients away.
class Decoder {
 public:
  /// All arguments must outlive the Decoder.
  Decoder(const Parameters& parameters, const DeviceInput& input, Sequences& sequences, const PassOptions& options);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() = default;

  /// Returns the normed hidden states [outputs, width], which a head takes. It stays in the last stage for that head.
  at::Tensor forward();
  /// Ends the pass. If that has gradients, it goes backward from `dhidden`, this tensor-parallel rank's term of the
  /// hidden states' gradient.
  void finish(at::Tensor dhidden = {});

 private:
  at::Tensor run_stage(std::size_t stage, const Tensors& inputs) const;

  Pass::Context context_;
  std::vector<BackwardGraph> graphs_;
};

}  // namespace troupe
