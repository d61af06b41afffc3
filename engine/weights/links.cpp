#include <troupe/engine/weights/links.hpp>

namespace troupe {

Links::Links(std::shared_ptr<ucx::Context> context, std::string own_server, Report report)
    : context_(std::move(context)), own_server_(std::move(own_server)), report_(std::move(report)) {}

ucx::Endpoint* Links::to(const std::string& server, const std::string& peer) {
  if (server == own_server_) return nullptr;
  if (!worker_) worker_.emplace(context_);
  ucx::Endpoint& link = links_.try_emplace(peer, *worker_, server, peer).first->second;
  if (reported_.insert(peer).second) report_(peer, link.transports());
  was_tcp_ = link.is_over_tcp();
  return &link;
}

void Links::drop(const std::string& peer) { links_.erase(peer); }

void Links::unmap(const std::string& peer) {
  if (const auto found = links_.find(peer); found != links_.end()) found->second.forget_keys();
}

const ucx::Region& Links::landing(const BucketPool& pool, std::size_t bytes, bool on_gpu) {
  if (!landing_ || landing_->bytes().size() < bytes || lands_on_gpu_ != on_gpu) {
    landing_ = pool.make_region(bytes, on_gpu, ucx::Region::Kind::own);
    lands_on_gpu_ = on_gpu;
  }
  return *landing_;
}

void Links::tidy() {
  for (auto& [peer, link] : links_) link.forget_unused_keys();
}

}  // namespace troupe
