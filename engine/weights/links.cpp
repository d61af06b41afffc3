#include <algorithm>

#include <troupe/engine/weights/links.hpp>

namespace troupe {

Links::Links(std::shared_ptr<ucx::Context> context, std::string own_server, Report report)
    : context_(std::move(context)), own_server_(std::move(own_server)), report_(std::move(report)) {}

ucx::Endpoint* Links::to(const std::string& server, const std::string& peer) {
  constexpr std::size_t max_links = 64;
  if (server == own_server_) return nullptr;
  if (const auto found = std::ranges::find(links_, peer, &Link::peer); found != links_.end()) {
    links_.splice(links_.begin(), links_, found);
  } else {
    if (!worker_) worker_.emplace(context_);
    if (links_.size() == max_links) links_.pop_back();
    links_.emplace_front(*worker_, server, peer);
    if (reported_.insert(peer).second) report_(peer, links_.front().endpoint.transports());
  }
  return &links_.front().endpoint;
}

void Links::drop(const std::string& peer) {
  links_.remove_if([&](const Link& link) { return link.peer == peer; });
}

const ucx::Region& Links::landing(std::size_t bytes) {
  if (!landing_ || landing_->bytes().size() < bytes) landing_.emplace(context_, bytes, ucx::Region::Kind::own);
  return *landing_;
}

void Links::tidy() {
  for (Link& link : links_) link.endpoint.forget_unused_keys();
}

}  // namespace troupe
