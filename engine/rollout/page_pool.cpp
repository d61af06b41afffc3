#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include <troupe/engine/rollout/page_pool.hpp>
#include <troupe/io/error.hpp>

namespace troupe {

PagePool::PagePool(std::int64_t pages) : free_(pages) {
  // Low pages go first and the last freed next, so that the cache touches no more memory than it needs.
  std::iota(free_.rbegin(), free_.rend(), 0);
}

void PagePool::grow(PageList& list, std::int64_t count) {
  ensure(count <= free_pages(), "pages are freed before they are taken");
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int32_t page = free_.back();
    free_.pop_back();
    if (page == std::ssize(pages_)) pages_.emplace_back();
    pages_.at(page).holders = 1;
    list.pages.push_back(page);
  }
}

void PagePool::release(PageList& list) {
  for (const std::int32_t page : std::views::reverse(list.pages)) {
    if (--pages_[page].holders > 0) continue;
    if (const auto offer = std::exchange(pages_[page].offer, std::nullopt)) offers_.erase(*offer);
    free_.push_back(page);
  }
  list = {};
}

PagePool::Key PagePool::key_of(const PageList& list, std::span<const std::int32_t> prompt, std::int64_t index) {
  Key key{index == 0 ? -1 : list.pages[index - 1], {}};
  std::ranges::copy(prompt.subspan(index * page_tokens, page_tokens), key.second.begin());
  return key;
}

PageList PagePool::start_prompt(std::span<const std::int32_t> prompt) {
  PageList list{.generation = generation_};
  for (; list.tokens + page_tokens < std::ssize(prompt); list.tokens += page_tokens) {
    const auto offer = offers_.find(key_of(list, prompt, std::ssize(list.pages)));
    if (offer == offers_.end()) break;
    ++pages_[offer->second].holders;
    list.pages.push_back(offer->second);
  }
  return list;
}

void PagePool::offer(const PageList& list, std::span<const std::int32_t> prompt, std::int64_t old_tokens) {
  if (list.generation != generation_) return;
  for (std::int64_t index = old_tokens / page_tokens; index < list.tokens / page_tokens; ++index) {
    const auto [offer, is_new] = offers_.try_emplace(key_of(list, prompt, index), list.pages[index]);
    if (is_new) pages_[offer->second].offer = offer;
  }
}

void PagePool::start_generation() {
  for (const std::int32_t page : std::views::values(offers_)) pages_[page].offer.reset();
  offers_.clear();
  ++generation_;
}

}  // namespace troupe
